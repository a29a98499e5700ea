// Moves runs of values between f32 scratch and memory whose dtype is known only at run time.
// Kernels use these at their edges, so that their inner loops need no dtype parameter.
#pragma once

#include <algorithm>

#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// target = source, for a float or fp8 source whose values `Target` holds.
template <class Target>
void widen(Target* target, const void* source, DType dtype, int64_t count) {
  visit_float_or_float8(dtype, [=]<class T>() {
    vectorize<kLanes>(count, [=](int64_t i, auto lanes) {
      store(target + i, load(static_cast<const T*>(source) + i, lanes), lanes);
    });
  });
}

/// target += source · factor, for a bf16, f16 or f32 source.
inline void add_widened(float* target, const void* source, DType dtype, int64_t count,
                        float factor = 1.0F) {
  visit_float(dtype, [=]<class T>() {
    vectorize<kLanes>(count, [=](int64_t i, auto lanes) {
      const F32 sum = fma(load(static_cast<const T*>(source) + i, lanes), splat(factor),
                          load(target + i, lanes));
      store(target + i, sum, lanes);
    });
  });
}

/// target = source · factor, for a float or fp8 target.
inline void narrow(void* target, DType dtype, const float* source, int64_t count,
                   float factor = 1.0F) {
  visit_float_or_float8(dtype, [=]<class T>() {
    vectorize<kLanes>(count, [=](int64_t i, auto lanes) {
      store(static_cast<T*>(target) + i, load(source + i, lanes) * factor, lanes);
    });
  });
}

/// target = source + other · factor, for a bf16, f16 or f32 target and an `other` like it.
inline void narrow_sum(void* target, DType dtype, const float* source, const void* other,
                       float factor, int64_t count) {
  visit_float(dtype, [=]<class T>() {
    vectorize<kLanes>(count, [=](int64_t i, auto lanes) {
      const F32 sum = fma(load(static_cast<const T*>(other) + i, lanes), splat(factor),
                          load(source + i, lanes));
      store(static_cast<T*>(target) + i, sum, lanes);
    });
  });
}

/// Makes a multiplier's left row: `source` as `operand`, which is its own dtype or a wider one,
/// and then zeros up to `padded_count`.
inline void copy_operand(std::byte* target, DType operand, const std::byte* source, DType dtype,
                         int64_t count, int64_t padded_count) {
  if (operand == dtype) {
    std::copy_n(source, count * size_of(dtype), target);
  } else if (operand == DType::kBFloat16) {
    widen(reinterpret_cast<BFloat16*>(target), source, dtype, count);
  } else {
    widen(reinterpret_cast<float*>(target), source, dtype, count);
  }
  std::fill(target + count * size_of(operand), target + padded_count * size_of(operand),
            std::byte{});
}

inline void scale(float* values, int64_t count, float factor) {
  vectorize<kLanes>(count, [=](int64_t i, auto lanes) {
    store(values + i, load(values + i, lanes) * factor, lanes);
  });
}

inline void fill(float* target, int64_t count, float value) {
  vectorize<kLanes>(count, [=](int64_t i, auto lanes) { store(target + i, splat(value), lanes); });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
