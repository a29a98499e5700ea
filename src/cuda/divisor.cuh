// Division by a number that the host knows, in three instructions where a GPU would take twenty.
#pragma once

#include <bit>

#include "cuda/launch.cuh"

namespace tilewright::cuda {

/// It and what it divides are below 2^31.
class Divisor {
 public:
  Divisor() : Divisor(1) {}
  explicit Divisor(int64_t value)
      : value_(static_cast<unsigned>(value)),
        shift_(std::bit_width(value_ - 1)),
        multiplier_(multiplier_for(value, shift_)) {}

  [[nodiscard]] TILEWRIGHT_INLINE int value() const { return static_cast<int>(value_); }

  friend TILEWRIGHT_DEVICE int operator/(unsigned dividend, const Divisor& divisor) {
    return static_cast<int>((__umulhi(dividend, divisor.multiplier_) + dividend) >> divisor.shift_);
  }
  friend TILEWRIGHT_DEVICE int operator%(unsigned dividend, const Divisor& divisor) {
    return static_cast<int>(dividend - dividend / divisor * divisor.value_);
  }

 private:
  static unsigned multiplier_for(int64_t value, unsigned shift) {
    return static_cast<unsigned>((((int64_t{1} << shift) - value) << 32) / value + 1);
  }

  unsigned value_;
  unsigned shift_;
  unsigned multiplier_;
};

}  // namespace tilewright::cuda
