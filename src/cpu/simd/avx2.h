// The vector primitives of the avx2 level; avx512.h documents them. Include simd.h, not this file.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstring>

#include "cpu/simd/lanes.h"
#include "formats/floats.h"
#include "formats/fp8.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

using F32 = float __attribute__((vector_size(32)));
using I32 = std::int32_t __attribute__((vector_size(32)));
using U32 = std::uint32_t __attribute__((vector_size(32)));
using Halves = std::int16_t __attribute__((vector_size(16)));

struct Pair {
  F32 first;
  F32 second;
};

// Arithmetic.

TILEWRIGHT_INLINE F32 splat(float value) { return _mm256_set1_ps(value); }
TILEWRIGHT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
TILEWRIGHT_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
TILEWRIGHT_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }

template <class Combine>
TILEWRIGHT_INLINE float reduce(F32 values, const Combine& combine) {
  values = combine(values, _mm256_permute2f128_ps(values, values, 1));
  values = combine(values, _mm256_permute_ps(values, 0x4E));
  return combine(values, _mm256_permute_ps(values, 0xB1))[0];
}
TILEWRIGHT_INLINE float sum_of(F32 values) {
  return reduce(values, [](F32 a, F32 b) { return a + b; });
}
TILEWRIGHT_INLINE float max_of(F32 values) {
  return reduce(values, [](F32 a, F32 b) { return max(a, b); });
}

// The 12-bit reciprocal is too coarse for f16, and refining it costs as much as dividing.
TILEWRIGHT_INLINE F32 quick_divide(F32 a, F32 b) { return a / b; }

template <class OnUnit>
TILEWRIGHT_INLINE F32 exp2_from(F32 x, const OnUnit& on_unit) {
  // The exponent field is 0 at the lower bound and all ones at the upper: zero and infinity.
  const F32 bounded = min(splat(128.0F), max(splat(-127.0F), x));
  const F32 whole = _mm256_floor_ps(bounded);
  return on_unit(bounded - whole) * F32((I32(_mm256_cvttps_epi32(whole)) + 127) << 23);
}

// Selection.

TILEWRIGHT_INLINE unsigned lanes_above(F32 a, F32 b) { return _mm256_movemask_ps(F32(a > b)); }
TILEWRIGHT_INLINE unsigned lanes_equal(F32 a, F32 b) { return _mm256_movemask_ps(F32(a == b)); }

// For each mask, the numbers of its set bits, one to a byte.
inline constexpr auto kCompressOrders = [] {
  std::array<std::uint64_t, 256> orders{};
  for (unsigned mask = 0; mask < orders.size(); ++mask) {
    for (int lane = kLanes - 1; lane >= 0; --lane) {
      if ((mask >> lane & 1U) != 0) orders[mask] = orders[mask] << 8 | lane;
    }
  }
  return orders;
}();

TILEWRIGHT_INLINE F32 compress(F32 values, unsigned chosen) {
  return _mm256_permutevar8x32_ps(values,
                                  _mm256_cvtepu8_epi32(_mm_loadu_si64(&kCompressOrders[chosen])));
}

// Lane order.

TILEWRIGHT_INLINE Pair deinterleave(Pair values) {
  return {__builtin_shufflevector(values.first, values.second, 0, 2, 4, 6, 8, 10, 12, 14),
          __builtin_shufflevector(values.first, values.second, 1, 3, 5, 7, 9, 11, 13, 15)};
}

TILEWRIGHT_INLINE Pair interleave(Pair values) {
  return {__builtin_shufflevector(values.first, values.second, 0, 8, 1, 9, 2, 10, 3, 11),
          __builtin_shufflevector(values.first, values.second, 4, 12, 5, 13, 6, 14, 7, 15)};
}

// Memory, as raw bits. AVX2 cannot mask narrow elements, so a tail is copied.

template <class Vector, int kElementBytes, class Lanes>
TILEWRIGHT_INLINE Vector load_bits(const void* source, Lanes lanes) {
  Vector vector{};
  if constexpr (kIsFull<Lanes>) {
    std::memcpy(&vector, source, sizeof(vector));
  } else {
    std::memcpy(&vector, source, lanes.count * kElementBytes);
  }
  return vector;
}

template <int kElementBytes, class Vector, class Lanes>
TILEWRIGHT_INLINE void store_bits(void* target, Vector vector, Lanes lanes) {
  if constexpr (kIsFull<Lanes>) {
    std::memcpy(target, &vector, sizeof(vector));
  } else {
    std::memcpy(target, &vector, lanes.count * kElementBytes);
  }
}

TILEWRIGHT_INLINE I32 load_words(const void* source, auto lanes) {
  return load_bits<I32, 4>(source, lanes);
}
TILEWRIGHT_INLINE void store_words(void* target, I32 words, auto lanes) {
  store_bits<4>(target, words, lanes);
}
TILEWRIGHT_INLINE I32 load_half_pairs(const void* source, auto lanes) {
  return load_bits<I32, 2>(source, lanes);
}
TILEWRIGHT_INLINE void store_half_pairs(void* target, I32 words, auto lanes) {
  store_bits<2>(target, words, lanes);
}
TILEWRIGHT_INLINE Halves load_halves(const void* source, auto lanes) {
  return load_bits<Halves, 2>(source, lanes);
}
TILEWRIGHT_INLINE void store_halves(void* target, Halves halves, auto lanes) {
  store_bits<2>(target, halves, lanes);
}

TILEWRIGHT_INLINE Halves load_eight_halves_each(const void* first, const void* /*second*/) {
  return load_halves(first, Full{});
}

TILEWRIGHT_INLINE Halves load_bytes(const void* source) {
  return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(source)));
}

// Takes lanes that each hold 0 to 65535.
TILEWRIGHT_INLINE __m128i narrow_words(__m256i words) {
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

TILEWRIGHT_INLINE void store_bytes(void* target, I32 values, auto lanes) {
  const __m128i halves = narrow_words(__m256i(values));
  store_bits<1>(target, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)), lanes);
}

template <bool kEvenOdd>
TILEWRIGHT_INLINE void store_int8(void* target, Pair values, auto lanes) {
  const __m256i packed =
      _mm256_packs_epi32(_mm256_cvtps_epi32(values.first), _mm256_cvtps_epi32(values.second));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1));
  const __m128i order = kEvenOdd
                            ? _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15)
                            : _mm_setr_epi8(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
  store_bits<1>(target, _mm_shuffle_epi8(bytes, order), lanes);
}

// Conversions.

TILEWRIGHT_INLINE F32 from_float16(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
TILEWRIGHT_INLINE Halves to_float16(F32 values) {
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}
TILEWRIGHT_INLINE I32 zero_extend(Halves halves) {
  return I32(_mm256_cvtepu16_epi32(__m128i(halves)));
}

TILEWRIGHT_INLINE __m256i round_to_high_halves(F32 values) {
  const auto is_number = I32(_mm256_cmp_ps(values, values, _CMP_ORD_Q));
  const I32 increment = (I32(values) >> 16 & 1) + 0x7FFF;
  return __m256i(I32(values) + (increment & is_number));
}

TILEWRIGHT_INLINE Halves to_bfloat16(F32 values) {
  return Halves(narrow_words(_mm256_srli_epi32(round_to_high_halves(values), 16)));
}

TILEWRIGHT_INLINE I32 to_bfloat16_pairs(Pair values) {
  return I32(_mm256_blend_epi16(_mm256_srli_epi32(round_to_high_halves(values.first), 16),
                                round_to_high_halves(values.second), 0xAA));
}

TILEWRIGHT_INLINE Halves low_halves(U32 words) {
  return Halves(narrow_words(__m256i(words & 0xFFFF)));
}
TILEWRIGHT_INLINE I32 round_to_integers(F32 values) { return I32(_mm256_cvtps_epi32(values)); }

// Words of four bytes.

TILEWRIGHT_INLINE U32 load_bytes_as_words(const void* source) {
  return U32(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

TILEWRIGHT_INLINE U32 gather_words(const unsigned* table, U32 indices) {
  return U32(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices),
                                    sizeof(unsigned)));
}

template <int kBytes>
TILEWRIGHT_INLINE U32 load_repeated(const void* source) {
  if constexpr (kBytes == 8) return U32(_mm256_broadcastq_epi64(_mm_loadu_si64(source)));
  return U32(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

TILEWRIGHT_INLINE U32 shuffle_bytes(U32 table, U32 indices) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

template <int kBit>
TILEWRIGHT_INLINE U32 by_lane_bit(U32 clear, U32 set) {
  return U32(_mm256_blend_epi32(__m256i(clear), __m256i(set), 0xFF / ((1 << kBit) + 1) << kBit));
}

template <bool kSmall>
TILEWRIGHT_INLINE I32 dot_bytes(U32 unsigned_bytes, I32 signed_bytes, I32 sums) {
  const auto a = __m256i(unsigned_bytes);
  const auto b = __m256i(signed_bytes);
  if constexpr (kSmall) {
    sums += I32(_mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)));
  } else {  // A pair of larger products would saturate 16 bits.
    sums += I32(_mm256_madd_epi16(__m256i(unsigned_bytes & 0x00FF00FF),
                                  _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8))) +
            I32(_mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8)));
  }
  asm("" : "+x"(sums));  // Or the compiler would put off the additions, and spill their terms.
  return sums;
}

/// Two `dot_bytes` at once, for unsigned bytes below 64.
TILEWRIGHT_INLINE I32 dot_bytes_twice(U32 a, I32 signed_a, U32 b, I32 signed_b, I32 sums) {
  const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(signed_a)),
                                         _mm256_maddubs_epi16(__m256i(b), __m256i(signed_b)));
  sums += I32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));
  return sums;
}

TILEWRIGHT_INLINE int sum_of(I32 values) {
  return std::bit_cast<int>(reduce(F32(values), [](F32 a, F32 b) { return F32(I32(a) + I32(b)); }));
}
TILEWRIGHT_INLINE int max_of(I32 values) {
  return std::bit_cast<int>(
      reduce(F32(values), [](F32 a, F32 b) { return I32(a) > I32(b) ? a : b; }));
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
