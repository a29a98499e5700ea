#pragma once

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct RmsNormOptions {
  Tensor weight;  ///< `[n]`; absent is 1.
  float eps = 1e-6F;
  float weight_offset = 0.0F;  ///< Added to `weight` in f32. Gemma uses 1.
  Tensor bias;                 ///< `[n]`
  Tensor residual;             ///< `[…, n]`
  float residual_scale = 1.0F;
  Tensor residual_out;  ///< `[…, n]`; receives z. May be `residual`.
  Tensor rstd;          ///< f32 `[…]` or `[…, 1]`; receives r.
};

/// out = z · r · (weight + weight_offset) + bias, where z = x + residual_scale · residual rounded
/// to x's dtype, and r = 1 / √(mean(z²) + eps) over the last dimension. `out` may be `x`.
/// Tensors have x's dtype, but an f32 `x` may have a 16-bit `out`.
TILEWRIGHT_API void rms_norm(const Tensor& out, const Tensor& x,
                             const RmsNormOptions& options = {});

}  // namespace tilewright
