#pragma once

#include "core/views.h"
#include "cuda/device.cuh"

namespace tilewright::cuda {

/// Copies `width` elements of each of the `rows` of `source` to the first rows of `target`.
void copy_rows(const Rows& target, const Rows& source, Range rows, int64_t width,
               cudaStream_t stream);

}  // namespace tilewright::cuda
