// The sort and the weighted sum of routes, for ops that group rows themselves.
#pragma once

#include "cuda/device.cuh"
#include "ops/routing/params.h"

namespace tilewright::cuda {

/// The ints of scratch that `sort_routes` needs. None while one block holds all routes.
int64_t sort_scratch_count(int64_t routes, int64_t experts);

/// One launch for up to 4096 routes, and two for more. See `plain_sort` for the parameters.
void sort_routes(const SortRoutesParams& params, int* scratch, cudaStream_t stream);

void combine_routes(const CombineRoutesParams& params, cudaStream_t stream);

}  // namespace tilewright::cuda
