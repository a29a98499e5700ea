// Products with float weights.
#pragma once

#include "ops/linear/cpu/gemm.h"
#include "ops/linear/cpu/weight_matrix.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// scale · x · weightᵀ, for a result that is `width` wide. They keep a reference to x.
const GemmOperands& dense_operands(const Rows& x, const WeightMatrix& weight, int64_t width,
                                   float scale, GemmSite& site);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
