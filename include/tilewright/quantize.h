// From floats to 8-bit or 4-bit codes, and back: x ≈ (code - zero) · scale.
//
// Codes are int8, e4m3, e5m2, or uint8 that holds two 4-bit codes, low half first. `scales` has one
// element, or is `[rows]` or `[rows, groups]`, where rows counts all dimensions of x but the last.
// `zeros` is shaped like it: int32 for int8 codes, and uint8 for 4-bit ones, whose zero is
// otherwise 8.
#pragma once

#include <cstdint>

#include "tilewright/activation.h"
#include "tilewright/export.h"
#include "tilewright/norm.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// How a code is computed, in f32. The three differ only next to a tie.
enum class Formula : std::uint8_t {
  kReciprocal,  ///< round(x · (1 / scale) + zero)
  kDivide,      ///< round(x / scale) + zero
  kRatio,       ///< round(x · (largest code / amax)), for dynamic f32 scales of rows or groups
};

struct QuantizeOptions {
  Tensor zeros;
  bool is_static = false;       ///< Whether `scales` and `zeros` are read, not written.
  std::int64_t group_size = 0;  ///< The last group may be shorter. 0 shares a row out evenly.
  Formula formula = Formula::kReciprocal;
  float min_amax = 0.0F;  ///< Bounds on amax, for dynamic scales without `zeros`. This one wins.
  Tensor max_amax;        ///< One f32.
};

/// out = x's codes, rounded to nearest even and saturated. A dynamic scale is amax / the largest
/// code, or with `zeros` (max - min) / the span of the codes, rounded to the dtype of `scales`.
TILEWRIGHT_API void quantize(const Tensor& out, const Tensor& x, const Tensor& scales,
                             const QuantizeOptions& options = {});

// These two give the bits of `rms_norm` or `activate` in x's dtype, followed by `quantize`, in one
// pass over memory. So one scale for several rows must be static.

TILEWRIGHT_API void rms_norm_quantize(const Tensor& out, const Tensor& x, const Tensor& scales,
                                      const QuantizeOptions& options, const RmsNormOptions& norm);

TILEWRIGHT_API void activate_quantize(const Tensor& out, const Tensor& x, const Tensor& scales,
                                      const QuantizeOptions& options,
                                      const ActivationOptions& activation);

struct DequantizeOptions {
  Tensor zeros;
  std::int64_t group_size = 0;
};

/// out = (codes - zeros) · scales, for 8-bit codes.
TILEWRIGHT_API void dequantize(const Tensor& out, const Tensor& codes, const Tensor& scales,
                               const DequantizeOptions& options = {});

}  // namespace tilewright
