// The few consecutive elements that one thread moves at a time, and their conversions.
#pragma once

#include <cuda_fp8.h>

#include <concepts>

#include "cuda/launch.cuh"
#include "formats/fp8.h"

namespace tilewright::cuda {

/// The widest access of one thread.
inline constexpr int kVectorBytes = 16;

template <class T>
inline constexpr int kPerVector = kVectorBytes / sizeof(T);

/// Elements stay packed in registers: the compiler would give each member of an array its own.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < kVectorBytes ? sizeof(T) * kCount : kVectorBytes) Chunk {
  static constexpr int kWords = sizeof(T) * kCount / 4;
  static_assert(kWords * 4 == sizeof(T) * kCount);
  unsigned words[kWords];
};

/// A chunk, widened.
template <int kCount>
struct Values {
  float values[kCount];

  TILEWRIGHT_DEVICE float& operator[](int index) { return values[index]; }
  TILEWRIGHT_DEVICE float operator[](int index) const { return values[index]; }
};

template <int kCount, class Function>
TILEWRIGHT_DEVICE Values<kCount> generate(const Function& value_at) {
  Values<kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result[i] = value_at(i);
  return result;
}

template <class To, class From>
TILEWRIGHT_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <Float8 T>
inline constexpr auto kInterpretation = std::is_same_v<T, Float8E4M3> ? __NV_E4M3 : __NV_E5M2;

/// Two values of 16 or 8 bits, in the low bits of `pair`.
template <class T>
TILEWRIGHT_DEVICE float2 decode_pair(unsigned pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half22float2(bits_as<__half2>(pair));
  } else {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, kInterpretation<T>));
  }
}

/// Rounds to nearest even. fp8 saturates.
template <class T>
TILEWRIGHT_DEVICE auto encode_pair(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bits_as<unsigned>(__floats2bfloat162_rn(low, high));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return bits_as<unsigned>(__floats2half2_rn(low, high));
  } else {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kInterpretation<T>);
  }
}

/// Two fp8 codes, in the low half of `pair`, as two 16-bit floats. It is exact.
template <class Wide, Float8 T>
TILEWRIGHT_DEVICE unsigned widen_pair(unsigned pair) {
  if constexpr (std::is_same_v<Wide, Float16>) {
    return bits_as<unsigned>(__nv_cvt_fp8x2_to_halfraw2(pair, kInterpretation<T>));
  } else {
    const float2 values = decode_pair<T>(pair);
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  }
}

// Unlike shifts and masks, these two fold into the conversions next to them.

TILEWRIGHT_DEVICE unsigned joined(std::uint16_t low, std::uint16_t high) {
  unsigned word = 0;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

TILEWRIGHT_DEVICE std::uint16_t half_of(unsigned word, int index) {
  std::uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[index];
}

/// From fp8, or from `Wide` itself.
template <class Wide, class T, int kCount>
TILEWRIGHT_DEVICE Chunk<Wide, kCount> widen(const Chunk<T, kCount>& chunk) {
  if constexpr (std::is_same_v<Wide, T>) {
    return chunk;
  } else {
    Chunk<Wide, kCount> wide;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      wide.words[i] = widen_pair<Wide, T>(half_of(chunk.words[i / 2], i % 2));
    }
    return wide;
  }
}

template <class T, int kCount>
TILEWRIGHT_DEVICE Values<kCount> decode(Chunk<T, kCount> chunk) {
  return generate<kCount>([&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(chunk.words[i]);
    } else {
      const int byte = i / 2 * 2 * sizeof(T);
      const float2 pair = decode_pair<T>(chunk.words[byte / 4] >> byte % 4 * 8);
      return i % 2 == 0 ? pair.x : pair.y;
    }
  });
}

template <class T, int kCount>
TILEWRIGHT_DEVICE Chunk<T, kCount> encode(const Values<kCount>& values) {
  Chunk<T, kCount> chunk;
#pragma unroll
  for (int i = 0; i < Chunk<T, kCount>::kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      chunk.words[i] = __float_as_uint(values[i]);
    } else if constexpr (sizeof(T) == 2) {
      chunk.words[i] = encode_pair<T>(values[2 * i], values[2 * i + 1]);
    } else {
      chunk.words[i] = joined(encode_pair<T>(values[4 * i], values[4 * i + 1]),
                              encode_pair<T>(values[4 * i + 2], values[4 * i + 3]));
    }
  }
  return chunk;
}

/// Stands for a count when the caller knows that a chunk is whole and aligned.
struct Whole {};

template <bool kWhole>
TILEWRIGHT_DEVICE auto whole_if(int64_t count) {
  if constexpr (kWhole) {
    return Whole{};
  } else {
    return count;
  }
}

template <int kCount, class T>
TILEWRIGHT_DEVICE bool is_whole(const T* address, int64_t count) {
  return count >= kCount &&
         reinterpret_cast<std::uintptr_t>(address) % alignof(Chunk<T, kCount>) == 0;
}

template <int kCount, class T>
TILEWRIGHT_DEVICE Chunk<T, kCount> load_chunk(const T* source, Whole /*whole*/ = {}) {
  return *reinterpret_cast<const Chunk<T, kCount>*>(source);
}

/// From any address. Elements from `count` on are zero, and their memory is not touched.
template <int kCount, class T>
TILEWRIGHT_DEVICE Chunk<T, kCount> load_chunk(const T* source, int64_t count) {
  if (is_whole<kCount>(source, count)) return load_chunk<kCount>(source);
  Chunk<T, kCount> chunk{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int byte = i * sizeof(T);
    const unsigned bits = i < count ? reinterpret_cast<const BitsOf<T>*>(source)[i] : 0;
    chunk.words[byte / 4] |= bits << byte % 4 * 8;
  }
  return chunk;
}

template <class T, int kCount>
TILEWRIGHT_DEVICE void store_chunk(T* target, const Chunk<T, kCount>& chunk, Whole /*whole*/ = {}) {
  *reinterpret_cast<Chunk<T, kCount>*>(target) = chunk;
}

/// To any address. Elements from `count` on are not stored.
template <class T, int kCount>
TILEWRIGHT_DEVICE void store_chunk(T* target, const Chunk<T, kCount>& chunk, int64_t count) {
  if (is_whole<kCount>(target, count)) return store_chunk(target, chunk);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int byte = i * sizeof(T);
    if (i < count) reinterpret_cast<BitsOf<T>*>(target)[i] = chunk.words[byte / 4] >> byte % 4 * 8;
  }
}

// For dtypes that are known only at run time. A load then waits for its data where it stands, so
// kernels use these for their lesser operands.

template <int kCount>
TILEWRIGHT_DEVICE Values<kCount> load_values(const std::byte* source, DType dtype, int64_t count) {
  return visit_float_or_float8(dtype, [&]<class T>() {
    return decode(load_chunk<kCount>(reinterpret_cast<const T*>(source), count));
  });
}

template <int kCount>
TILEWRIGHT_DEVICE void store_values(std::byte* target, DType dtype, const Values<kCount>& values,
                                    int64_t count) {
  visit_float_or_float8(dtype, [&]<class T>() {
    store_chunk(reinterpret_cast<T*>(target), encode<T>(values), count);
  });
}

/// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
TILEWRIGHT_DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& each : registers) asm volatile("" : "+f"(each)::"memory");
}
template <std::integral T, int kCount>
TILEWRIGHT_DEVICE void pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& each : registers) asm volatile("" : "+r"(each)::"memory");
}

/// 2^x, to 2 units in the last place, with subnormal results flushed.
TILEWRIGHT_DEVICE float quick_exp2(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// 1 / x, to 1 unit in the last place, with subnormals flushed.
TILEWRIGHT_DEVICE float quick_reciprocal(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace tilewright::cuda
