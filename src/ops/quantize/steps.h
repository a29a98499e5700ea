// The arithmetic of quantisation, for every back end. `Float` is a float or a vector of them.
#pragma once

#include <limits>

#include "ops/quantize/params.h"

namespace tilewright {

/// Adding this to a float under 2^22 rounds it to an integer, which the low bits then hold.
inline constexpr float kRounder = 0x1.8p23F;

template <class Float>
TILEWRIGHT_INLINE Float rounded(Float value) {
  return (value + kRounder) - kRounder;
}

// These give `b` if `a` is NaN.
template <class Float>
TILEWRIGHT_INLINE Float lesser(Float a, Float b) {
#ifdef __CUDA_ARCH__
  return fminf(a, b);
#else
  return a < b ? a : b;
#endif
}
template <class Float>
TILEWRIGHT_INLINE Float greater(Float a, Float b) {
#ifdef __CUDA_ARCH__
  return fmaxf(a, b);
#else
  return a > b ? a : b;
#endif
}

template <class Float>
TILEWRIGHT_INLINE Float all(float value) {
  return value - Float{};
}

/// The least and the greatest of some values, leaving out NaN.
template <class Float>
struct Extent {
  Float low = all<Float>(kInfinity);
  Float high = all<Float>(-kInfinity);

  TILEWRIGHT_INLINE void include(const Extent& other) {
    low = lesser(other.low, low);
    high = greater(other.high, high);
  }
  [[nodiscard]] TILEWRIGHT_INLINE Float amax() const { return greater(-low, high); }
};

/// How a group's values become codes.
template <class Float>
struct Step {
  Float scale;
  Float zero;
  Float factor;  ///< What the formula multiplies or divides by.
};

/// Whether a scale's reciprocal is finite. With any other scale, every code is the zero.
template <class Float>
TILEWRIGHT_INLINE auto is_usable(Float scale) {
  return greater(-scale, scale) >= std::numeric_limits<float>::min();
}

template <class Float>
TILEWRIGHT_INLINE Step<Float> step_from(const Quantizer& quantizer, Float scale, Float zero) {
  const Float divisor = is_usable(scale) ? scale : all<Float>(kInfinity);
  return {scale, zero, quantizer.formula == Formula::kDivide ? divisor : 1.0F / divisor};
}

// `stored(scale)` rounds to the dtype of the scales.

TILEWRIGHT_ANY_CALLEE
template <class Float, class Stored>
TILEWRIGHT_INLINE Step<Float> symmetric_step(const Quantizer& quantizer, Float amax,
                                             const Stored& stored) {
  if (quantizer.max_amax != nullptr) amax = lesser(all<Float>(*quantizer.max_amax), amax);
  amax = greater(amax, all<Float>(quantizer.min_amax));
  const float largest = quantizer.highest - quantizer.out.middle();
  const Float scale = stored(amax / largest);
  const auto zero = all<Float>(quantizer.out.middle());
  if (quantizer.formula != Formula::kRatio) return step_from(quantizer, scale, zero);
  return {scale, zero, is_usable(scale) ? largest / amax : Float{}};
}

TILEWRIGHT_ANY_CALLEE
template <class Float, class Stored>
TILEWRIGHT_INLINE Step<Float> asymmetric_step(const Quantizer& quantizer, Extent<Float> extent,
                                              const Stored& stored) {
  // The extent takes in 0 where the zero would not fit: in 4 bits, or in what `kRounder` allows.
  const bool is_4_bit = quantizer.out.is_4_bit();
  const Float least_span = is_4_bit ? all<Float>(kInfinity) : extent.amax() * 0x1p-13F;
  const auto is_wide = extent.high - extent.low > least_span;
  const Float low = is_wide ? extent.low : lesser(extent.low, Float{});
  const Float high = is_wide ? extent.high : greater(extent.high, Float{});
  const Float scale = stored((high - low) / (quantizer.highest - quantizer.lowest));
  const Float exact = quantizer.lowest - (is_usable(scale) ? low / scale : Float{});
  const Float bounded = lesser(exact, all<Float>(is_4_bit ? quantizer.highest : 0x1p22F));
  return step_from(quantizer, scale, rounded(bounded));
}

/// What is left to round and saturate. A formula that `divides` rounds before it adds the zero.
template <class Float>
TILEWRIGHT_INLINE Float with_zero(Float scaled, Float zero, bool divides) {
  return (divides ? rounded(scaled) : scaled) + zero;
}

/// A float whose low bits hold `value`, rounded and saturated. NaN gives the lowest code.
template <class Float>
TILEWRIGHT_INLINE Float integer_code(Float value, float lowest, float highest) {
  return lesser(greater(value, all<Float>(lowest)), all<Float>(highest)) + kRounder;
}

}  // namespace tilewright
