// For ops that quantise the inputs of their own products.
#pragma once

#include "cuda/device.cuh"
#include "ops/quantize/params.h"

namespace tilewright::cuda {

/// It takes a `Scratch` only for a dynamic scale of the whole tensor.
void quantize(const QuantizeParams& params, cudaStream_t stream);

}  // namespace tilewright::cuda
