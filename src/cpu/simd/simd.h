// The vector vocabulary that kernels are written in.
//
// `F32` and `I32` are the compiler's own vector types, so operators, comparisons and `?:` work on
// them. One file per instruction set supplies the primitives; this one builds typed loads and
// stores on top. Values are always f32 in registers, whatever they are in memory.
#pragma once

#include <cstring>

#include "cpu/panel.h"

#ifdef __AVX512F__
#include "cpu/simd/avx512.h"
#else
#include "cpu/simd/avx2.h"
#endif

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int kPairLanes = 2 * kLanes;
inline constexpr int kPanelParts = kPanelWidth / kLanes;  ///< The vectors in a panel's line.

TILEWRIGHT_INLINE F32 abs(F32 values) { return F32(I32(values) & 0x7FFFFFFF); }

/// 0, 1, 2, …
TILEWRIGHT_INLINE I32 lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_words(kNumbers, Full{});
}

/// `values`, with `filler` in the lanes past a tail.
template <class Lanes>
TILEWRIGHT_INLINE F32 fill_rest(F32 values, Lanes lanes, float filler) {
  if constexpr (!kIsFull<Lanes>) values = lane_numbers() < lanes.count ? values : splat(filler);
  return values;
}

// One vector.

/// What the result of `load_quickly` has yet to be multiplied by.
template <Float8 T>
inline constexpr float kQuickLoadGain = std::is_same_v<T, Float8E4M3> ? 256.0F : 1.0F;

/// The f16 bits of e4m3 codes / 256, from 16-bit lanes that hold each code sign-extended and
/// shifted left by 7. That is already the value, even if subnormal, but for a copy of the sign in
/// bit 14. It must go unless the code is NaN: only then does adding one carry into it.
template <class Shorts>
TILEWRIGHT_INLINE Shorts e4m3_as_float16(Shorts shifted) {
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

template <Float8 T>
TILEWRIGHT_INLINE F32 load_quickly(const T* codes) {
  if constexpr (std::is_same_v<T, Float8E5M2>) return from_float16(load_bytes(codes) << 8);
  return from_float16(e4m3_as_float16<Halves>(load_bytes(codes) << 7));
}

template <class T, class Lanes = Full>
TILEWRIGHT_INLINE F32 load(const T* source, Lanes lanes = {}) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return F32(zero_extend(load_halves(source, lanes)) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(load_halves(source, lanes));
  } else if constexpr (sizeof(T) == 1) {
    T codes[kLanes] = {};
    if constexpr (kIsFull<Lanes>) {
      std::memcpy(codes, source, kLanes);
    } else {
      std::memcpy(codes, source, lanes.count);
    }
    if constexpr (Float8<T>) {
      return load_quickly(codes) * kQuickLoadGain<T>;
    } else {
      static_assert(std::is_same_v<T, std::int8_t>);
      return __builtin_convertvector(zero_extend(load_bytes(codes)) << 16 >> 16, F32);
    }
  } else {
    static_assert(std::is_same_v<T, float>);
    return F32(load_words(source, lanes));
  }
}

template <class T, class Lanes = Full>
TILEWRIGHT_INLINE void store(T* target, F32 values, Lanes lanes = {}) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_halves(target, to_bfloat16(values), lanes);
  } else if constexpr (std::is_same_v<T, Float16>) {
    store_halves(target, to_float16(values), lanes);
  } else if constexpr (Float8<T>) {
    store_bytes(target, encode_float8<T, I32>(values), lanes);
  } else {
    static_assert(std::is_same_v<T, float>);
    store_words(target, I32(values), lanes);
  }
}

// Two vectors, covering `kPairLanes` consecutive elements.

enum class Order : std::uint8_t {
  kHalves,   ///< The first `kLanes` elements, then the rest.
  kEvenOdd,  ///< Elements 0, 2, 4, …, then 1, 3, 5, …
};

/// The order that needs no shuffle, for code that treats all elements alike. Two bf16 values share
/// a 32-bit lane, from which a shift and a mask widen them.
template <class T>
inline constexpr Order kFastOrder = std::is_same_v<T, BFloat16> ? Order::kEvenOdd : Order::kHalves;

TILEWRIGHT_INLINE F32 even_bfloat16(I32 pairs) { return F32(pairs << 16); }
TILEWRIGHT_INLINE F32 odd_bfloat16(I32 pairs) { return F32(pairs & ~0xFFFF); }

template <Order kOrder, class T, class Lanes = Full>
TILEWRIGHT_INLINE Pair load_pair(const T* source, Lanes lanes = {}) {
  if constexpr (kOrder == Order::kHalves) {
    return {load(source, first_half<kLanes>(lanes)),
            load(source + kLanes, second_half<kLanes>(lanes))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const I32 pairs = load_half_pairs(source, lanes);
    return {even_bfloat16(pairs), odd_bfloat16(pairs)};
  } else {
    return deinterleave(load_pair<Order::kHalves>(source, lanes));
  }
}

template <Order kOrder, class T, class Lanes = Full>
TILEWRIGHT_INLINE void store_pair(T* target, Pair values, Lanes lanes = {}) {
  if constexpr (kOrder == Order::kHalves) {
    store(target, values.first, first_half<kLanes>(lanes));
    store(target + kLanes, values.second, second_half<kLanes>(lanes));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_half_pairs(target, to_bfloat16_pairs(values), lanes);
  } else {
    store_pair<Order::kHalves>(target, interleave(values), lanes);
  }
}

/// Applies `function` to the first vectors of `pairs`, and to the second.
template <class Function, class... Pairs>
TILEWRIGHT_INLINE Pair each(const Function& function, Pairs... pairs) {
  return {function(pairs.first...), function(pairs.second...)};
}

/// Asks for a cache line that will be read after the work in hand: as far as L2, not L1.
TILEWRIGHT_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
