// What follows the activation in every linear layer.
#pragma once

#include "cuda/chunk.cuh"
#include "ops/linear/params.h"

namespace tilewright::cuda {

/// values + scale · the `count` elements of `terms` from `column` on.
template <int kCount>
TILEWRIGHT_DEVICE Values<kCount> plus_scaled(const Values<kCount>& values, float scale,
                                             const Rows& terms, int64_t row, int64_t column,
                                             int64_t count) {
  const auto loaded = load_values<kCount>(terms.at(row, column), terms.dtype(), count);
  return generate<kCount>([&](int i) { return fmaf(scale, loaded[i], values[i]); });
}

/// Adds the residual, and stores the first `count` results.
template <int kCount>
TILEWRIGHT_DEVICE void store_results(const Epilogue& epilogue, int64_t row, int64_t column,
                                     Values<kCount> results, int64_t count) {
  if (epilogue.residual) {
    results = plus_scaled(results, epilogue.residual_scale, epilogue.residual, row, column, count);
  }
  store_values(epilogue.out.at(row, column), epilogue.out.dtype(), results, count);
}

}  // namespace tilewright::cuda
