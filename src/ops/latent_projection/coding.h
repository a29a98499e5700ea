// The arithmetic of a `Coding`, for both back ends.
#pragma once

#include "ops/latent_projection/params.h"
#include "ops/quantize/steps.h"

namespace tilewright {

/// A `Coding`, for one row.
class RowCoder {
 public:
  /// `amax` matters only if the coding has no scales.
  TILEWRIGHT_INLINE RowCoder(const Coding& coding, int64_t row, float amax)
      : coding_(coding),
        scale_(coding.scales ? coding.scales[static_cast<unsigned>(row) %
                                             static_cast<unsigned>(coding.scales.count())]
                             : amax / kHighest),
        offset_(coding.offset == nullptr ? 0.0F : *coding.offset) {}

  /// Tells the product that takes the codes about them.
  TILEWRIGHT_INLINE void publish(int64_t row) const {
    if (coding_.found_scales != nullptr) coding_.found_scales[row] = scale_;
    if (coding_.zeros != nullptr) coding_.zeros[row] = -1;
  }

  /// As `integer_code` gives it. `through_half` rounds to f16.
  TILEWRIGHT_ANY_CALLEE
  template <class Float, class ThroughHalf>
  [[nodiscard]] TILEWRIGHT_INLINE Float code_of(Float value,
                                                const ThroughHalf& through_half) const {
    value = coding_.multiplies ? value * scale_ : value / (is_usable(scale_) ? scale_ : kInfinity);
    if (coding_.rounds_to_half) value = through_half(value + offset_);
    return integer_code(value, kLowest, kHighest);
  }

 private:
  static constexpr float kLowest = -128;
  static constexpr float kHighest = 127;

  const Coding& coding_;
  float scale_;
  float offset_;
};

}  // namespace tilewright
