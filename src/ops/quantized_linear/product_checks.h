// The checks of what a quantised matrix is multiplied by.
#pragma once

#include "ops/quantized_linear/params.h"

namespace tilewright {

/// Declares x, in a dtype that its device can multiply by `weight`'s kind of codes.
Argument check_x(Checks& checks, const Tensor& x, const QuantizedWeight& weight);

/// Requires `weight` to take inputs of `dtype`, which the argument `name` decides.
void check_operand(const Checks& checks, const char* op, const char* name, DType dtype,
                   const WeightView& weight);

/// Checks `scales`, and that `weight` takes such an x.
RowScales check_x_scales(Checks& checks, const char* op, const Tensor& x, const Tensor& scales,
                         int64_t group_size, const WeightView& weight);

/// Gives `params`, which has the rest, its `x_zeros` and `weight_sums`.
void check_x_zeros(Checks& checks, const Tensor& zeros, const Tensor& sums,
                   QuantizedLinearParams& params);

}  // namespace tilewright
