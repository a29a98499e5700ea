// The vector primitives of the avx512 and avx512_bf16 levels. Include simd.h, not this file.
#pragma once

#include <immintrin.h>

#include "cpu/simd/lanes.h"
#include "formats/floats.h"
#include "formats/fp8.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

using F32 = float __attribute__((vector_size(64)));
using I32 = std::int32_t __attribute__((vector_size(64)));
using U32 = std::uint32_t __attribute__((vector_size(64)));

/// Twice `kLanes` values.
struct Pair {
  F32 first;
  F32 second;
};

TILEWRIGHT_INLINE std::uint32_t mask_of(Tail lanes) { return (1ULL << lanes.count) - 1; }

// Arithmetic. `min` and `max` return `b` if either operand is NaN.

TILEWRIGHT_INLINE F32 splat(float value) { return _mm512_set1_ps(value); }
TILEWRIGHT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
TILEWRIGHT_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
TILEWRIGHT_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
TILEWRIGHT_INLINE float sum_of(F32 values) { return _mm512_reduce_add_ps(values); }
TILEWRIGHT_INLINE float max_of(F32 values) { return _mm512_reduce_max_ps(values); }

/// a / b, to 14 bits or better.
TILEWRIGHT_INLINE F32 quick_divide(F32 a, F32 b) { return a * _mm512_rcp14_ps(b); }

/// 2^x, given `on_unit(f)` = 2^f for f in [0, 1].
template <class OnUnit>
TILEWRIGHT_INLINE F32 exp2_from(F32 x, const OnUnit& on_unit) {
  const F32 fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(on_unit(fraction), x);
}

// Selection. Bit i of a result describes lane i.

TILEWRIGHT_INLINE unsigned lanes_above(F32 a, F32 b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}
TILEWRIGHT_INLINE unsigned lanes_equal(F32 a, F32 b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}

/// Moves the `chosen` lanes to the front, in order.
TILEWRIGHT_INLINE F32 compress(F32 values, unsigned chosen) {
  return _mm512_mask_compress_ps(values, chosen, values);
}

// Lane order.

TILEWRIGHT_INLINE Pair deinterleave(Pair values) {
  const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const auto odd = __m512i(I32(even) + 1);
  return {_mm512_permutex2var_ps(values.first, even, values.second),
          _mm512_permutex2var_ps(values.first, odd, values.second)};
}

TILEWRIGHT_INLINE Pair interleave(Pair values) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const auto high = __m512i(I32(low) + 8);
  return {_mm512_permutex2var_ps(values.first, low, values.second),
          _mm512_permutex2var_ps(values.first, high, values.second)};
}

// Memory, as raw bits.

TILEWRIGHT_INLINE I32 load_words(const void* source, Full /*lanes*/) {
  return I32(_mm512_loadu_si512(source));
}
TILEWRIGHT_INLINE I32 load_words(const void* source, Tail lanes) {
  return I32(_mm512_maskz_loadu_epi32(mask_of(lanes), source));
}
TILEWRIGHT_INLINE void store_words(void* target, I32 words, Full /*lanes*/) {
  _mm512_storeu_si512(target, __m512i(words));
}
TILEWRIGHT_INLINE void store_words(void* target, I32 words, Tail lanes) {
  _mm512_mask_storeu_epi32(target, mask_of(lanes), __m512i(words));
}

/// `lanes` counts 16-bit elements here, of which a vector holds twice `kLanes`.
template <class Lanes>
TILEWRIGHT_INLINE I32 load_half_pairs(const void* source, Lanes lanes) {
  if constexpr (kIsFull<Lanes>) {
    return load_words(source, lanes);
  } else {
    return I32(_mm512_maskz_loadu_epi16(mask_of(lanes), source));
  }
}
template <class Lanes>
TILEWRIGHT_INLINE void store_half_pairs(void* target, I32 words, Lanes lanes) {
  if constexpr (kIsFull<Lanes>) {
    store_words(target, words, lanes);
  } else {
    _mm512_mask_storeu_epi16(target, mask_of(lanes), __m512i(words));
  }
}

/// `kLanes` 16-bit elements.
using Halves = std::int16_t __attribute__((vector_size(32)));

TILEWRIGHT_INLINE Halves load_halves(const void* source, Full /*lanes*/) {
  return Halves(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
}
TILEWRIGHT_INLINE Halves load_halves(const void* source, Tail lanes) {
  return Halves(_mm256_maskz_loadu_epi16(mask_of(lanes), source));
}
TILEWRIGHT_INLINE void store_halves(void* target, Halves halves, Full /*lanes*/) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), __m256i(halves));
}
TILEWRIGHT_INLINE void store_halves(void* target, Halves halves, Tail lanes) {
  _mm256_mask_storeu_epi16(target, mask_of(lanes), __m256i(halves));
}

/// Eight from `first`, and if there are lanes left, eight from `second`.
TILEWRIGHT_INLINE Halves load_eight_halves_each(const void* first, const void* second) {
  return Halves(
      _mm256_loadu2_m128i(static_cast<const __m128i*>(second), static_cast<const __m128i*>(first)));
}

/// Sign-extends `kLanes` bytes.
TILEWRIGHT_INLINE Halves load_bytes(const void* source) {
  return Halves(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

/// Stores lanes that each hold 0 to 255.
template <class Lanes>
TILEWRIGHT_INLINE void store_bytes(void* target, I32 values, Lanes lanes) {
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(values));
  if constexpr (kIsFull<Lanes>) {
    _mm_storeu_si128(static_cast<__m128i*>(target), bytes);
  } else {
    _mm_mask_storeu_epi8(target, mask_of(lanes), bytes);
  }
}

/// Stores values under 2^31 as int8, rounded and saturated. NaN gives -128.
template <bool kEvenOdd, class Lanes>
TILEWRIGHT_INLINE void store_int8(void* target, Pair values, Lanes lanes) {
  // Each 16 bytes get four of `first`, and then four of `second`.
  const __m512i packed =
      _mm512_packs_epi32(_mm512_cvtps_epi32(values.first), _mm512_cvtps_epi32(values.second));
  const __m256i bytes = _mm512_cvtsepi16_epi8(
      kEvenOdd ? _mm512_unpacklo_epi16(packed, _mm512_bsrli_epi128(packed, 8))
               : _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
  if constexpr (kIsFull<Lanes>) {
    _mm256_storeu_si256(static_cast<__m256i*>(target), bytes);
  } else {
    _mm256_mask_storeu_epi8(target, mask_of(lanes), bytes);
  }
}

// Conversions. All round to nearest even.

TILEWRIGHT_INLINE F32 from_float16(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
TILEWRIGHT_INLINE Halves to_float16(F32 values) {
  return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}
TILEWRIGHT_INLINE I32 zero_extend(Halves halves) {
  return I32(_mm512_cvtepu16_epi32(__m256i(halves)));
}

TILEWRIGHT_INLINE Halves low_halves(U32 words) {
  return Halves(_mm512_cvtepi32_epi16(__m512i(words)));
}
TILEWRIGHT_INLINE I32 round_to_integers(F32 values) { return I32(_mm512_cvtps_epi32(values)); }

// Words of four bytes.

TILEWRIGHT_INLINE U32 load_bytes_as_words(const void* source) {
  return U32(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

TILEWRIGHT_INLINE U32 gather_words(const unsigned* table, U32 indices) {
  return U32(_mm512_i32gather_epi32(__m512i(indices), table, sizeof(unsigned)));
}

/// 8 or 16 bytes, over and over.
template <int kBytes>
TILEWRIGHT_INLINE U32 load_repeated(const void* source) {
  if constexpr (kBytes == 8) return U32(_mm512_broadcastq_epi64(_mm_loadu_si64(source)));
  return U32(_mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

/// Each byte of `indices` picks from its own 16 bytes of `table`, or gives zero if it is negative.
TILEWRIGHT_INLINE U32 shuffle_bytes(U32 table, U32 indices) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

/// `set` in the lanes whose number has the bit `kBit`, and `clear` in the others.
template <int kBit>
TILEWRIGHT_INLINE U32 by_lane_bit(U32 clear, U32 set) {
  return U32(
      _mm512_mask_mov_epi32(__m512i(clear), 0xFFFF / ((1 << kBit) + 1) << kBit, __m512i(set)));
}

/// sums[i] += the four products of unsigned and signed bytes in lane i. `kSmall` promises unsigned
/// bytes below 128.
template <bool kSmall>
TILEWRIGHT_INLINE I32 dot_bytes(U32 unsigned_bytes, I32 signed_bytes, I32 sums) {
  // g++ 12 copies the sums around the intrinsic, and then runs out of registers.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

TILEWRIGHT_INLINE int sum_of(I32 values) { return _mm512_reduce_add_epi32(__m512i(values)); }
TILEWRIGHT_INLINE int max_of(I32 values) { return _mm512_reduce_max_epi32(__m512i(values)); }

#ifdef __AVX512BF16__

// These instructions flush subnormals to zero, as the bf16 dot products do.
TILEWRIGHT_INLINE Halves to_bfloat16(F32 values) { return Halves(_mm512_cvtneps_pbh(values)); }

/// Lane i of the result holds `first[i]` in its low half and `second[i]` in its high half.
TILEWRIGHT_INLINE I32 to_bfloat16_pairs(Pair values) {
  const I32 lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto order = __m512i(lane | (lane + 16) << 16);
  return I32(
      _mm512_permutexvar_epi16(order, __m512i(_mm512_cvtne2ps_pbh(values.second, values.first))));
}

/// sums[i] += both products of the bf16 pairs in lane i.
TILEWRIGHT_INLINE F32 dot_pairs(I32 a, I32 b, F32 sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // For the reason in `dot_bytes`.
  return sums;
}

#else

// Leaves each bf16 in the high half of its lane. A NaN is not rounded, which could carry it away.
TILEWRIGHT_INLINE __m512i round_to_high_halves(F32 values) {
  const auto bits = __m512i(values);
  const __m512i half = _mm512_set1_epi32(0x7FFF);
  const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
  const __m512i increment = _mm512_mask_mov_epi32(half, odd, _mm512_set1_epi32(0x8000));
  return _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(values, values, _CMP_ORD_Q), bits,
                               increment);
}

TILEWRIGHT_INLINE Halves to_bfloat16(F32 values) {
  return Halves(_mm512_cvtepi32_epi16(_mm512_srli_epi32(round_to_high_halves(values), 16)));
}

/// Lane i of the result holds `first[i]` in its low half and `second[i]` in its high half.
TILEWRIGHT_INLINE I32 to_bfloat16_pairs(Pair values) {
  return I32(_mm512_mask_blend_epi16(0xAAAAAAAA,
                                     _mm512_srli_epi32(round_to_high_halves(values.first), 16),
                                     round_to_high_halves(values.second)));
}

#endif

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
