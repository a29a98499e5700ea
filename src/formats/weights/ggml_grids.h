// ggml's blocks of indices into a grid: a fixed table of rows of four or eight weights. The build
// takes the tables from the `gguf` package (cmake/ggml_tables.py), as quads.
#pragma once

#include "formats/weights/ggml.h"
#include "ggml_tables.h"

namespace tilewright {
namespace ggml {

/// Magnitudes, which a sign bit negates about this code.
inline constexpr int kGridZero = 64;

/// Quad `quad` of a run, from grid rows of eight.
template <class Reader>
TILEWRIGHT_DECODER auto from_rows_of_8(const unsigned* grid, typename Reader::Word row, int quad) {
  return Reader::gather(grid + quad % 2, row << 1);
}

/// `signs` has a bit for each input of the run.
template <class Word>
TILEWRIGHT_DECODER Word with_signs(Word magnitudes, Word signs, int quad) {
  const Word negated = spread_bits(signs >> 4 * quad);
  return ((magnitudes | kGridZero * kEachByte) ^ ((negated << 7) - negated)) + negated;
}

/// Completes the low seven bits of each byte with an eighth, which makes their parity even.
template <class Word>
TILEWRIGHT_DECODER Word with_parity(Word bytes) {
  bytes &= 0x7F * kEachByte;
  Word parity = bytes ^ bytes << 4;
  parity ^= parity << 2;
  return bytes | ((parity ^ parity << 1) & 0x80 * kEachByte);
}

/// The signs of a run, from four fields of seven bits.
template <class Word>
TILEWRIGHT_DECODER Word signs_of_fields(Word fields) {
  return with_parity((fields & 0x7F) | (fields << 1 & 0x7F00) | (fields << 2 & 0x7F0000) |
                     (fields << 3 & 0x7F000000));
}

/// unit · (2 · factor + 1)
template <class Reader>
TILEWRIGHT_DECODER auto odd_multiple(typename Reader::Float unit, typename Reader::Word factor) {
  return unit * Reader::to_float(factor << 1 | 1);
}

/// The 1-bit types are (-1, 0 or 1) ± ⅛. Their grid holds 0, 8 and 16, so eighths about this code.
inline constexpr int kTernaryZero = 9;

template <class Reader>
TILEWRIGHT_DECODER auto ternary(typename Reader::Word row, typename Reader::Word is_lower,
                                int quad) {
  return from_rows_of_8<Reader>(kIq1Grid, row, quad) + (~is_lower & 1) * (2 * kEachByte);
}

}  // namespace ggml

template <>
struct Block<WeightCode::kIq2_Xxs> : BlockShape<256, 66, 32, ggml::kGridZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto rows = block.word(2 + 8 * run);
    const auto rest = block.word(6 + 8 * run);
    const auto signs = ggml::signs_of_fields(rest);
    const auto quad_at = [&](int quad) {
      const auto row = rows >> quad / 2 * 8 & 255;
      return ggml::with_signs(ggml::from_rows_of_8<Reader>(kIq2XxsGrid, row, quad), signs, quad);
    };
    const auto scale = ggml::odd_multiple<Reader>(ggml::half_at(block, 0) * 0.125F, rest >> 28);
    return {quad_at, scale, scale};
  }
};

template <>
struct Block<WeightCode::kIq2_Xs> : BlockShape<256, 74, 16, ggml::kGridZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto signs = ggml::with_parity(
        Reader::template pick_bytes<0x7531>(block.word(2 + 8 * run), block.word(6 + 8 * run)) >> 1);
    const auto quad_at = [&](int quad) {
      const auto row = block.half(2 + 8 * run + quad / 2 * 2) & 511;
      return ggml::with_signs(ggml::from_rows_of_8<Reader>(kIq2XsGrid, row, quad), signs, quad);
    };
    const auto unit = ggml::half_at(block, 0) * 0.125F;
    const auto factors = block.byte(66 + run);
    return {quad_at, ggml::odd_multiple<Reader>(unit, factors & 15),
            ggml::odd_multiple<Reader>(unit, factors >> 4)};
  }
};

template <>
struct Block<WeightCode::kIq2_S> : BlockShape<256, 82, 16, ggml::kGridZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto low = block.word(2 + 4 * run);
    const auto signs = block.word(34 + 4 * run);
    const auto high = block.byte(66 + run);
    const auto quad_at = [&](int quad) {
      const auto row = (low >> quad / 2 * 8 & 255) | (high >> quad / 2 * 2 & 3) << 8;
      return ggml::with_signs(ggml::from_rows_of_8<Reader>(kIq2SGrid, row, quad), signs, quad);
    };
    const auto unit = ggml::half_at(block, 0) * 0.125F;
    const auto factors = block.byte(74 + run);
    return {quad_at, ggml::odd_multiple<Reader>(unit, factors & 15),
            ggml::odd_multiple<Reader>(unit, factors >> 4)};
  }
};

template <>
struct Block<WeightCode::kIq3_Xxs> : BlockShape<256, 98, 32, ggml::kGridZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto rest = block.word(66 + 4 * run);
    const auto signs = ggml::signs_of_fields(rest);
    const auto quad_at = [&](int quad) {
      const auto row = block.word(2 + 8 * run + quad / 4 * 4) >> quad % 4 * 8 & 255;
      return ggml::with_signs(Reader::gather(kIq3XxsGrid, row), signs, quad);
    };
    const auto scale = ggml::odd_multiple<Reader>(ggml::half_at(block, 0) * 0.25F, rest >> 28);
    return {quad_at, scale, scale};
  }
};

template <>
struct Block<WeightCode::kIq3_S> : BlockShape<256, 110, 32, ggml::kGridZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto high = block.byte(66 + run);
    const auto signs = block.word(74 + 4 * run);
    const auto quad_at = [&](int quad) {
      const auto low = block.word(2 + 8 * run + quad / 4 * 4) >> quad % 4 * 8 & 255;
      return ggml::with_signs(Reader::gather(kIq3SGrid, low | (high >> quad & 1) << 8), signs,
                              quad);
    };
    const auto scale =
        ggml::odd_multiple<Reader>(ggml::half_at(block, 0), block.word(106) >> 4 * run & 15);
    return {quad_at, scale, scale};
  }
};

template <>
struct Block<WeightCode::kIq1_S> : BlockShape<256, 50, 32, ggml::kTernaryZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto low = block.word(2 + 4 * run);
    const auto rest = block.half(34 + 2 * run);
    const auto quad_at = [&](int quad) {
      const auto row = (low >> quad / 2 * 8 & 255) | (rest >> quad / 2 * 3 & 7) << 8;
      return ggml::ternary<Reader>(row, rest >> 15, quad);
    };
    const auto scale = ggml::odd_multiple<Reader>(ggml::half_at(block, 0) * 0.125F, rest >> 12 & 7);
    return {quad_at, scale, scale};
  }
};

template <>
struct Block<WeightCode::kIq1_M> : BlockShape<256, 56, 16, ggml::kTernaryZero> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto low = block.word(4 * run);
    const auto high = block.half(32 + 2 * run);
    const auto quad_at = [&](int quad) {
      const auto rest = high >> quad / 2 * 4;
      return ggml::ternary<Reader>((low >> quad / 2 * 8 & 255) | (rest & 7) << 8, rest >> 3, quad);
    };
    // The block's f16 is spread over the top nibbles of its four words of factors.
    const auto nibble = [&](int index) { return block.half(48 + 2 * index) >> 12 << 4 * index; };
    const auto unit = Reader::from_half(nibble(0) | nibble(1) | nibble(2) | nibble(3)) * 0.125F;
    const auto factors = block.half(48 + run / 2 * 2) >> run % 2 * 6;
    return {quad_at, ggml::odd_multiple<Reader>(unit, factors & 7),
            ggml::odd_multiple<Reader>(unit, factors >> 3 & 7)};
  }
};

}  // namespace tilewright
