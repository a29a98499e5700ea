// x, as the copy engine reads it: in place if it can, or else from a copy.
#pragma once

#include "ops/quantized_linear/cuda/product/grouping.cuh"

namespace tilewright::cuda {

/// An f32 x is the sum of this many terms of the weight's dtype, which follow each other in a row.
inline constexpr int kFloatTerms = 3;

struct ProductOperand {
  ByteMatrices bytes;
  DType dtype;
  int terms;
  RowScales scales;
  int64_t rows_per_token;
};

/// The scratch that `operand_of` needs for each row of the product, or 0 if it needs none.
int64_t copied_row_bytes(const QuantizedLinearParams& params, bool is_sorted);

ProductOperand operand_of(const StackedProduct& product, const Grouping& grouping,
                          std::byte* scratch, cudaStream_t stream);

}  // namespace tilewright::cuda
