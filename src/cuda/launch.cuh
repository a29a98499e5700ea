// Launches kernels so that each starts up while the one before it finishes.
#pragma once

#include <limits>

#include "core/common.h"
#include "cuda/device.cuh"

#define TILEWRIGHT_DEVICE __device__ __forceinline__
// For a lambda that is too long for the compiler to inline by itself.
#define TILEWRIGHT_INLINED __attribute__((always_inline))

namespace tilewright::cuda {

struct Grid {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  unsigned cluster_size = 0;  ///< For kernels that use clusters.
};

/// Lets the next kernel set itself up, once all blocks of this one have said so.
TILEWRIGHT_DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Waits for the stream's earlier work. Every kernel calls it before it touches global memory.
TILEWRIGHT_DEVICE void await_inputs() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  allow_next_kernel();
}

/// Brings a kernel's parameters to the constant cache, for while it waits. Store the result. A miss
/// stalls a warp, so `kShares` warps may each take a `share`.
template <int kShares = 1, class Arguments>
TILEWRIGHT_DEVICE unsigned touch_parameters(const Arguments& arguments, unsigned share = 0) {
  constexpr unsigned kLines = ceil_div(sizeof(Arguments), kCacheLine);
  unsigned sum = 0;
#pragma unroll
  for (unsigned line = 0; line < kLines; line += kShares) {
    sum += reinterpret_cast<const unsigned*>(
        &arguments)[min(line + share, kLines - 1) * (kCacheLine / sizeof(unsigned))];
  }
  return sum;
}

template <class Arguments>
void launch_kernel(void (*kernel)(Arguments), const Grid& grid, cudaStream_t stream,
                   const Arguments& arguments) {
  if (grid.blocks > std::numeric_limits<int>::max()) throw ValueError("too many rows for a GPU");
  if (grid.shared_bytes > 0) allow_shared_bytes(reinterpret_cast<void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster_size, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster_size > 0 ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

/// The block's `Grid::shared_bytes` from `offset` on, as a `T`.
template <class T>
TILEWRIGHT_DEVICE T& dynamic_shared(int offset = 0) {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes + offset);
}

}  // namespace tilewright::cuda
