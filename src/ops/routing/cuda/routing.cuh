// The sort and the weighted sum of routes, for ops that group rows themselves.
#pragma once

#include "cuda/device.cuh"
#include "ops/routing/params.h"

namespace tilewright::cuda {

/// The ints of scratch that `sort_routes` needs. None while one block holds all routes.
int64_t sort_scratch_count(int64_t routes, int64_t experts);

/// One launch for up to 8192 routes, and two for more. See `plain_sort` for the parameters.
void sort_routes(const SortRoutesParams& params, int* scratch, cudaStream_t stream);

/// What an expert layer adds to `combine_routes`.
struct LayerTerms {
  Rows residual;
  /// For routes that were not sorted. One whose id is among `experts` has the row of its own
  /// number.
  RouteIds unsorted;
};

void combine_routes(const CombineRoutesParams& params, cudaStream_t stream,
                    const LayerTerms& layer = {});

}  // namespace tilewright::cuda
