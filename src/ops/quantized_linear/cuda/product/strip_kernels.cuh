#pragma once

#include "ops/quantized_linear/cuda/product/kernels.cuh"
#include "ops/quantized_linear/strips.h"

namespace tilewright::cuda {

/// For weights in strips, and an x of the same dtype.
ProductKernels strip_kernels(DType operand);

}  // namespace tilewright::cuda
