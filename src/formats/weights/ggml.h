// ggml's blocks of integer codes. `run` counts the runs of 32 inputs in a block.
#pragma once

#include "formats/weights/block.h"

namespace tilewright {
namespace ggml {

template <class Reader>
TILEWRIGHT_DECODER auto half_at(const Reader& block, int offset) {
  return Reader::from_half(block.half(offset));
}

/// Bits `shift` and up of each of the four bytes at `offset`.
template <int kBits, class Reader>
TILEWRIGHT_DECODER auto fields_at(const Reader& block, int offset, int shift) {
  return block.word(offset) >> shift & ((1U << kBits) - 1) * kEachByte;
}

/// Of 16 bytes whose low nibbles come first.
template <class Reader>
TILEWRIGHT_DECODER auto nibbles_at(const Reader& block, int offset, int quad) {
  return fields_at<4>(block, offset + quad % 4 * 4, quad / 4 * 4);
}

/// Of 64 bytes with four 2-bit fields each.
template <class Reader>
TILEWRIGHT_DECODER auto crumbs_at(const Reader& block, int offset, int run, int quad) {
  return fields_at<2>(block, offset + run / 4 * 32 + 4 * quad, run % 4 * 2);
}

/// The low four bits of `word`, one to a byte.
template <class Word>
TILEWRIGHT_DECODER Word spread_bits(Word word) {
  return (word & 15) * 0x00204081 & kEachByte;
}

/// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps an offset, perhaps fifth bits, and nibbles.
template <int kBits, bool kHasOffset>
struct Legacy
    : BlockShape<32, (kHasOffset ? 4 : 2) + 4 * kBits, 32, kHasOffset ? 0 : 1 << (kBits - 1)> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int /*run*/) {
    const auto quad_at = [&](int quad) {
      auto codes = nibbles_at(block, Legacy::kBytes - 16, quad);
      if constexpr (kBits == 5)
        codes |= spread_bits(block.word(Legacy::kBytes - 20) >> 4 * quad) << 4;
      return codes;
    };
    const auto scale = half_at(block, 0);
    const auto offset = kHasOffset ? half_at(block, 2) : typename Reader::Float{};
    return {quad_at, scale, scale, offset, offset};
  }
};

/// Q4_K and Q5_K: twelve bytes hold a 6-bit factor of the scale and of the offset for each run.
template <int kBits>
struct WithMinimums : BlockShape<256, 16 + 32 * kBits, 32, 0> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto factor = [&](int which) {
      const auto first = block.byte(4 + 4 * which + run % 4);
      const auto last = (block.byte(12 + run % 4) >> 4 * which & 15) | first >> 6 << 4;
      return half_at(block, 2 * which) * Reader::to_float(run < 4 ? first & 63 : last);
    };
    const auto quad_at = [&](int quad) {
      auto codes =
          fields_at<4>(block, WithMinimums::kBytes - 128 + run / 2 * 32 + 4 * quad, run % 2 * 4);
      if constexpr (kBits == 5) codes |= fields_at<1>(block, 16 + 4 * quad, run) << 4;
      return codes;
    };
    return {quad_at, factor(0), factor(0), -factor(1), -factor(1)};
  }
};

inline constexpr ByteTable kNonLinearLevels({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25,
                                             38, 53, 69, 89, 113},
                                            128);

}  // namespace ggml

template <>
struct Block<WeightCode::kQ4_0> : ggml::Legacy<4, false> {};
template <>
struct Block<WeightCode::kQ4_1> : ggml::Legacy<4, true> {};
template <>
struct Block<WeightCode::kQ5_0> : ggml::Legacy<5, false> {};
template <>
struct Block<WeightCode::kQ5_1> : ggml::Legacy<5, true> {};
template <>
struct Block<WeightCode::kQ4_K> : ggml::WithMinimums<4> {};
template <>
struct Block<WeightCode::kQ5_K> : ggml::WithMinimums<5> {};

template <>
struct Block<WeightCode::kQ8_0> : BlockShape<32, 34, 32, 128> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int /*run*/) {
    const auto scale = ggml::half_at(block, 0);
    return {[&](int quad) { return block.word(2 + 4 * quad) ^ 0x80 * kEachByte; }, scale, scale};
  }
};

template <>
struct Block<WeightCode::kQ2_K> : BlockShape<256, 84, 16, 0> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto factor = [&](int half, int which) {
      return ggml::half_at(block, 80 + 2 * which) *
             Reader::to_float(block.half(2 * run) >> (8 * half + 4 * which) & 15);
    };
    return {[&](int quad) { return ggml::crumbs_at(block, 16, run, quad); }, factor(0, 0),
            factor(1, 0), -factor(0, 1), -factor(1, 1)};
  }
};

template <>
struct Block<WeightCode::kQ3_K> : BlockShape<256, 110, 16, 4> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto scale = [&](int half) {
      const auto low = block.half(96 + run % 4 * 2) >> (8 * half + run / 4 * 4) & 15;
      const auto high = block.half(104 + run % 2 * 2) >> (8 * half + run / 2 * 2) & 3;
      return ggml::half_at(block, 108) * Reader::to_float((low | high << 4) - 32);
    };
    const auto quad_at = [&](int quad) {
      return ggml::crumbs_at(block, 32, run, quad) | ggml::fields_at<1>(block, 4 * quad, run) << 2;
    };
    return {quad_at, scale(0), scale(1)};
  }
};

template <>
struct Block<WeightCode::kQ6_K> : BlockShape<256, 210, 16, 32> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto scale = [&](int half) {
      return ggml::half_at(block, 208) *
             Reader::to_float((block.byte(192 + 2 * run + half) ^ 128) - 128);
    };
    const auto quad_at = [&](int quad) {
      return ggml::fields_at<4>(block, run / 4 * 64 + run % 2 * 32 + 4 * quad, run / 2 % 2 * 4) |
             ggml::crumbs_at(block, 128, run, quad) << 4;
    };
    return {quad_at, scale(0), scale(1)};
  }
};

template <>
struct Block<WeightCode::kIq4_Nl> : BlockShape<32, 18, 32, 128> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int /*run*/) {
    const auto quad_at = [&](int quad) {
      return Reader::template look_up<ggml::kNonLinearLevels>(ggml::nibbles_at(block, 2, quad));
    };
    const auto scale = ggml::half_at(block, 0);
    return {quad_at, scale, scale};
  }
};

template <>
struct Block<WeightCode::kIq4_Xs> : BlockShape<256, 136, 32, 128> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int run) {
    const auto quad_at = [&](int quad) {
      return Reader::template look_up<ggml::kNonLinearLevels>(
          ggml::nibbles_at(block, 8 + 16 * run, quad));
    };
    const auto factor = (block.word(4) >> 4 * run & 15) | (block.half(2) >> 2 * run & 3) << 4;
    const auto scale = ggml::half_at(block, 0) * Reader::to_float(factor - 32);
    return {quad_at, scale, scale};
  }
};

}  // namespace tilewright
