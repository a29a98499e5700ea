// The GEMM behind `quantized_linear`, `grouped_linear`, `add_lora` and `mix_experts`.
#pragma once

#include "ops/quantized_linear/cuda/product/operand.cuh"

namespace tilewright::cuda {

/// `scratch` has `copied_row_bytes` for each row of `grouping`.
void multiply(const StackedProduct& product, const Grouping& grouping, std::byte* scratch,
              cudaStream_t stream);

}  // namespace tilewright::cuda
