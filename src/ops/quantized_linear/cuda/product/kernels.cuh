// The kernels of each engine. Each family has a file of its own, so that they compile in parallel.
#pragma once

#include <span>

#include "ops/quantized_linear/cuda/product/call.cuh"

namespace tilewright::cuda {

struct ProductKernel {
  int tokens;
  int slabs;
  void (*function)(ProductCall);
};

/// One for each size of tile, from the smallest up.
using ProductKernels = std::span<const ProductKernel>;

ProductKernels direct_kernels(BFloat16 operand, int family);
ProductKernels direct_kernels(Float16 operand, int family);
ProductKernels run_kernels(DType operand, const StagedWeight& weight);
ProductKernels in_place_kernels(DType operand);
ProductKernels nibble_kernels();
ProductKernels exact_kernels();
ProductKernels promoting_kernels(DType operand);
ProductKernels masking_kernels(DType operand);

}  // namespace tilewright::cuda
