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

/// The part of a product that one launch computes.
struct ProductShape {
  int64_t rows;
  int64_t segments;  ///< The most that have rows, or 0 with one matrix.
  Range channel_tiles;
  int stages;
};

struct ProductPlan {
  ProductKernel kernel;
  Schedule schedule;
  ProductMemory memory;
  Grid grid;
};

/// The second, if there is one, takes what would be a last, mostly idle wave of the first's tiles.
std::pair<ProductPlan, std::optional<ProductPlan>> plan_product(const ProductCall& call,
                                                                const ProductShape& shape,
                                                                ProductKernels kernels,
                                                                const EngineCosts& costs);

}  // namespace tilewright::cuda
