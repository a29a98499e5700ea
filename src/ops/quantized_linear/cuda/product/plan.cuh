// Picks the size of a product's tiles, how blocks share them, and the depth of its rings.
#pragma once

#include "ops/quantized_linear/cuda/product/kernels.cuh"

namespace tilewright::cuda {

/// What the plan has to know about the engine.
struct EngineCosts {
  int operand_bytes;
  int decode_cycles;  ///< For a piece of a tile.
  bool needs_patches;
};

struct ProductPlan {
  ProductKernel kernel;
  DenseSchedule schedule;
  ProductMemory memory;
  Grid grid;
};

ProductPlan plan_product(const QuantizedLinearParams& params, const StagedWeight& weight,
                         ProductKernels kernels, const EngineCosts& costs);

}  // namespace tilewright::cuda
