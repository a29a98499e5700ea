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

/// Waits for the stream's earlier work. Every kernel calls it before it touches global memory.
TILEWRIGHT_DEVICE void await_inputs() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

/// Brings a kernel's parameters to the constant cache, for while it waits. Store the result.
template <class Arguments>
TILEWRIGHT_DEVICE unsigned touch_parameters(const Arguments& arguments) {
  unsigned sum = 0;
#pragma unroll
  for (std::size_t byte = 0; byte < sizeof(Arguments); byte += kCacheLine) {
    sum += reinterpret_cast<const unsigned*>(&arguments)[byte / sizeof(unsigned)];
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
