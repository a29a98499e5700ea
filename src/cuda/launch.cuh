// What every CUDA entry does around its launch: picks the device and reports failures.
#pragma once

#include <cuda_runtime.h>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda {

inline const char* describe(cudaError_t status) {
  if (status == cudaErrorNoKernelImageForDevice) {
    return "the CUDA kernels need a Hopper GPU (compute capability 9.0)";
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

/// Runs `launch(stream)` with `device` current, then restores the caller's device.
template <class Launch>
const char* launch_on(const Device& device, const Launch& launch) {
  int previous = 0;
  cudaError_t status = cudaGetDevice(&previous);
  const bool switches = status == cudaSuccess && previous != device.index;
  if (switches) status = cudaSetDevice(device.index);
  if (status != cudaSuccess) return describe(status);
  launch(static_cast<cudaStream_t>(device.stream));
  status = cudaGetLastError();
  if (switches) cudaSetDevice(previous);
  return describe(status);
}

}  // namespace tilewright::cuda

/// Exports `launch(params, stream)` as the CUDA kernel of the op `name`.
#define TILEWRIGHT_CUDA_ENTRY(name, Params, launch)                                                \
  extern "C" TILEWRIGHT_API const char* tilewright_cuda_##name(const void* params,                 \
                                                               const tilewright::Device& device) { \
    return tilewright::cuda::launch_on(device, [&](cudaStream_t stream) {                          \
      launch(*static_cast<const Params*>(params), stream);                                         \
    });                                                                                            \
  }
