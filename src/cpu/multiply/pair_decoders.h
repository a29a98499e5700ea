// Decoders that turn a panel's lines into bf16 pairs, for the dot-product and tile instructions.
#pragma once

#include <array>

#include "cpu/multiply/multiplier.h"
#include "cpu/simd/quads.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

struct PairOperands {
  using Left = std::int32_t;
  using Sum = F32;
  static constexpr bool kTakesSpans = true;

  static TILEWRIGHT_INLINE F32 multiply_add(Left left, I32 right, F32 sums) {
    return dot_pairs(I32{} + left, right, sums);
  }
};

struct BFloat16Pairs : PairOperands {
  static constexpr DType kRight = DType::kBFloat16;
  static constexpr int kSteps = 1;

  static TILEWRIGHT_INLINE I32 decode(const std::byte* line, int /*step*/, int /*part*/) {
    return load_words(line, Full{});
  }
};

/// Looks up both bytes of each code's bf16: six instructions for 64 values. Shifting the fields
/// into place would turn subnormal codes into bf16 subnormals, which the products flush.
template <Float8 Format, auto kPanel>
struct Float8Pairs : PairOperands {
  static constexpr auto kRight = kPanel;
  static constexpr int kSteps = 2;

  static TILEWRIGHT_INLINE I32 decode(const std::byte* line, int step, int /*part*/) {
    const __m512i codes = _mm512_permutexvar_epi8(vector_at(kUnpackOrder.data()), vector_at(line));
    const __m512i low = look_up(kLowBytes, codes);
    const __m512i high = look_up(kHighBytes, codes) | (codes & _mm512_set1_epi8(-128));
    return I32(step == 0 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high));
  }

 private:
  using Table = std::array<std::uint8_t, 128>;

  static constexpr Table table_of(int shift) {
    Table table{};
    for (int code = 0; code < 128; ++code) {
      table[code] = std::bit_cast<std::uint32_t>(decode_float8<Format>(code)) >> shift;
    }
    return table;
  }

  alignas(kCacheLine) static constexpr Table kLowBytes = table_of(16);
  alignas(kCacheLine) static constexpr Table kHighBytes = table_of(24);

  // Unpacking takes eight bytes from each 16: four channels by two depth steps.
  alignas(kCacheLine) static constexpr auto kUnpackOrder = [] {
    std::array<std::uint8_t, kCacheLine> order{};
    for (int i = 0; i < kCacheLine; ++i) {
      const int channel = i / 16 * 4 + i % 8 / 2;
      const int depth = i % 16 / 8 * 2 + i % 2;
      order[i] = std::is_same_v<decltype(kPanel), Quads> ? channel * 4 + depth
                                                         : depth * kPanelWidth + channel;
    }
    return order;
  }();

  static TILEWRIGHT_INLINE __m512i vector_at(const void* bytes) {
    return _mm512_loadu_si512(bytes);
  }
  static TILEWRIGHT_INLINE __m512i look_up(const Table& table, __m512i codes) {
    return _mm512_permutex2var_epi8(vector_at(table.data()), codes, vector_at(&table[kCacheLine]));
  }
};

/// Codes of up to five bits: one instruction puts two of them in 16 bits each, and one looks them
/// up, less `kZero`.
template <Quads kQuads, int kZero = 0>
struct SmallCodePairs : PairOperands {
  static constexpr Quads kRight = kQuads;
  static constexpr int kSteps = line_depth(kQuads) / 2;

  static TILEWRIGHT_INLINE I32 decode(const std::byte* line, int step, int /*part*/) {
    const U32 first_bits = make_words([&](int lane) {
      const int bit = lane % 2 * 32 + step % 2 * 16 + step / 2 * 4;
      return bit | (bit + 8) << 16;
    });
    const U32 values =
        make_words([](int lane) { return value_of(2 * lane) | value_of(2 * lane + 1) << 16; });
    const __m512i codes =
        _mm512_multishift_epi64_epi8(__m512i(first_bits), _mm512_loadu_si512(line));
    return I32(_mm512_permutexvar_epi16(codes, __m512i(values)));
  }

 private:
  static constexpr unsigned value_of(int index) {
    unsigned code = kQuads == Quads::kBytesBelow32 ? index : index % 16;
    if (kQuads == Quads::kE2M1Nibbles) code = kE2M1Doubled.words[code / 4] >> code % 4 * 8 & 255;
    return std::bit_cast<unsigned>(static_cast<float>(static_cast<int>(code) - kZero)) >> 16;
  }
};

using E4M3Pairs = Float8Pairs<Float8E4M3, DType::kFloat8E4M3>;
using E5M2Pairs = Float8Pairs<Float8E5M2, DType::kFloat8E5M2>;

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
