// The checks of `quantize`, for the ops that end with it.
#pragma once

#include "core/checks.h"
#include "ops/quantize/params.h"

namespace tilewright {

/// For `width` values in each row of `x`.
Quantizer check_quantizer(Checks& checks, const Tensor& out, const Tensor& x, int64_t width,
                          const Tensor& scales, const QuantizeOptions& options);

void require_one_pass(const Checks& checks, const Quantizer& quantizer);

}  // namespace tilewright
