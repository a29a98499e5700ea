// Loads that keep one unit of the CPU as busy as it can be. Benchmarks time them to find the
// ceiling that a kernel is held against.
#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Reads the uint8 vector `memory` once, on all threads, each in eight interleaved streams.
TILEWRIGHT_API void probe_read(const Tensor& memory);

/// Does at least `operations` floating-point operations on all threads, with the multiplier that
/// serves `sample`'s dtype, on operands that stay in L1.
TILEWRIGHT_API void probe_multiply(const Tensor& sample, std::int64_t operations);

}  // namespace tilewright
