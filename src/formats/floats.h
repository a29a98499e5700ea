// The 16-bit float types, and code that picks a C++ type from a dtype.
#pragma once

#include <bit>
#include <limits>
#include <numbers>
#include <type_traits>

#include "core/common.h"
#include "core/views.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace tilewright {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

#ifdef __CUDACC__

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

#else

/// The upper half of a float. g++ 12 has no such type on x86.
class BFloat16 {
 public:
  BFloat16() = default;

  /// Rounds to nearest even.
  TILEWRIGHT_INLINE explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
    bits_ = (is_nan ? wide | 0x400000U : wide + 0x7FFFU + (wide >> 16 & 1U)) >> 16;
  }

  TILEWRIGHT_INLINE explicit operator float() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits_) << 16);
  }

 private:
  std::uint16_t bits_;
};

using Float16 = _Float16;

#endif

/// The unsigned integer of the same size.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, std::uint8_t,
                                  std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>>;

/// Calls `function.template operator()<T>()` with the type of a bf16, f16 or f32 `dtype`.
TILEWRIGHT_ANY_CALLEE
template <class Function>
TILEWRIGHT_HOST_DEVICE auto visit_float(DType dtype, const Function& function) {
  if (dtype == DType::kBFloat16) return function.template operator()<BFloat16>();
  if (dtype == DType::kFloat16) return function.template operator()<Float16>();
  return function.template operator()<float>();
}

/// A bf16, f16 or f32 vector.
class Floats {
 public:
  Floats() = default;
  TILEWRIGHT_INLINE explicit Floats(const List& elements) : elements_(elements) {}
  explicit Floats(const Tensor& tensor) : elements_(List::elements_of(tensor)) {}

  TILEWRIGHT_INLINE explicit operator bool() const { return count() > 0; }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t count() const { return elements_.count(); }

  TILEWRIGHT_INLINE float operator[](int64_t index) const {
    const DType dtype = elements_.dtype();
    if (dtype == DType::kBFloat16) return static_cast<float>(*elements_.row<BFloat16>(index));
    if (dtype == DType::kFloat16) return static_cast<float>(*elements_.row<Float16>(index));
    return *elements_.row<float>(index);
  }

  /// The element, or `absent` if the tensor was not given.
  [[nodiscard]] TILEWRIGHT_INLINE float value_or(int64_t index, float absent) const {
    return *this ? (*this)[index] : absent;
  }

  [[nodiscard]] TILEWRIGHT_INLINE Floats moved(int64_t bytes) const {
    return Floats(elements_.moved(bytes));
  }

 private:
  List elements_;
};

}  // namespace tilewright
