// The two 8-bit float formats: a sign, an exponent and 3 or 2 mantissa bits.
#pragma once

#include <bit>
#include <limits>

#include "formats/floats.h"

namespace tilewright {

/// float8_e4m3fn. It has no infinity, and only the all-ones code is NaN.
struct Float8E4M3 {
  static constexpr int kMantissaBits = 3;
  static constexpr int kBias = 7;
  static constexpr int kMaxCode = 0x7E;  // 448
  static constexpr bool kHasInfinity = false;
  std::uint8_t bits;
};

/// float8_e5m2: the upper byte of an f16.
struct Float8E5M2 {
  static constexpr int kMantissaBits = 2;
  static constexpr int kBias = 15;
  static constexpr int kMaxCode = 0x7B;  // 57344
  static constexpr bool kHasInfinity = true;
  std::uint8_t bits;
};

template <class T>
concept Float8 = std::is_same_v<T, Float8E4M3> || std::is_same_v<T, Float8E5M2>;

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

/// The value of a code. It is exact, and exact again when narrowed to bf16.
template <Float8 Format>
constexpr float decode_float8(int code) {
  const int magnitude = code & 0x7F;
  const int exponent = magnitude >> Format::kMantissaBits;
  const int mantissa = magnitude & ((1 << Format::kMantissaBits) - 1);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << Format::kMantissaBits);
  const int power = (exponent == 0 ? 1 : exponent) - Format::kBias - Format::kMantissaBits;
  float value = static_cast<float>(significand) * std::bit_cast<float>((power + 127) << 23);
  if (magnitude > Format::kMaxCode) {
    const bool infinite = Format::kHasInfinity && mantissa == 0;
    value =
        infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  }
  return code == magnitude ? value : -value;
}

/// An e8m0 scale is 2^(code - 127), or NaN for 255. `Int` is int or a vector of them.
template <class Int>
TILEWRIGHT_INLINE constexpr Int e8m0_as_float_bits(Int code) {
  return ((code + 1) & 0xFE) == 0 ? code << 23 | 1 << 22 : code << 23;
}

constexpr float decode_e8m0(int code) { return std::bit_cast<float>(e8m0_as_float_bits(code)); }

/// The code nearest to |value|, ties to even, saturating. `Float` and `Int` are float and int32_t,
/// or vectors of them.
template <Float8 Format, class Int, class Float>
TILEWRIGHT_INLINE Int encode_magnitude(Float value) {
  constexpr int kDropped = 23 - Format::kMantissaBits;
  constexpr int kRebias = (127 - Format::kBias) << 23;
  constexpr int kLargest = kRebias + (Format::kMaxCode << kDropped);
  constexpr int kSmallestNormal = kRebias + (1 << 23);
  // Adding this float leaves a subnormal's code in the low bits, rounded by the hardware.
  constexpr int kAligner = kSmallestNormal + (kDropped << 23);

  const Int magnitude = std::bit_cast<Int>(value) & 0x7FFFFFFF;
  const Int clamped = magnitude < kLargest ? magnitude : kLargest;
  const Int normal =
      (clamped - kRebias + ((1 << (kDropped - 1)) - 1) + (clamped >> kDropped & 1)) >> kDropped;
  const Int subnormal =
      std::bit_cast<Int>(std::bit_cast<Float>(clamped) + std::bit_cast<float>(kAligner)) - kAligner;
  return clamped < kSmallestNormal ? subnormal : normal;
}

/// The nearest code, as `encode_magnitude` finds it. NaN stays NaN.
template <Float8 Format, class Int, class Float>
TILEWRIGHT_INLINE Int encode_float8(Float value) {
  const Int bits = std::bit_cast<Int>(value);
  const Int finite = encode_magnitude<Format, Int>(value);
  return ((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7F : finite) | (bits >> 24 & 0x80);
}

/// As `visit_float`, for a dtype that may also be fp8.
TILEWRIGHT_ANY_CALLEE
template <class Function>
TILEWRIGHT_HOST_DEVICE auto visit_float_or_float8(DType dtype, const Function& function) {
  if (dtype == DType::kFloat8E4M3) return function.template operator()<Float8E4M3>();
  if (dtype == DType::kFloat8E5M2) return function.template operator()<Float8E5M2>();
  return visit_float(dtype, function);
}

}  // namespace tilewright
