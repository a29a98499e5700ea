// The two ways to copy pages, as the host sees them.
#pragma once

#include "cuda/device.cuh"
#include "ops/upkeep/params.h"

namespace tilewright::cuda {

/// The GPU can address both sides.
void copy_mapped(const CopyPagesParams& params, cudaStream_t stream);

/// One side is host memory that is not pinned. This may wait for the stream, and when it returns
/// it has done with that side.
void copy_pageable(const CopyPagesParams& params, cudaStream_t stream);

}  // namespace tilewright::cuda
