// The arithmetic of an int8 cache, for every back end.
#pragma once

#include "ops/quantize/steps.h"

namespace tilewright {

/// How one row is stored, given its largest magnitude.
class Int8Row {
 public:
  TILEWRIGHT_INLINE explicit Int8Row(float amax) : scale_(amax / kLargest) {}

  [[nodiscard]] TILEWRIGHT_INLINE float scale() const { return scale_; }

  /// A float, or a vector of them, whose low byte is the code.
  template <class Float>
  [[nodiscard]] TILEWRIGHT_INLINE Float code_of(Float value) const {
    return integer_code(value / (is_usable(scale_) ? scale_ : kInfinity), -kLargest, kLargest);
  }

 private:
  static constexpr float kLargest = 127.0F;
  float scale_;
};

}  // namespace tilewright
