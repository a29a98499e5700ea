// What every CUDA entry does around its launches: picks the device and reports failures.
#pragma once

#include <cuda_runtime.h>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda {

/// Throws unless `status` is success.
void check(cudaError_t status);

int current_device();
int multiprocessor_count();

/// Raises a kernel's limit of dynamic shared memory to at least `bytes`. It never falls, since
/// another thread may be about to launch the kernel with more.
void allow_shared_bytes(const void* kernel, int bytes);

/// Lets this thread allocate while a stream is being captured into a graph.
class AllowAllocation {
 public:
  AllowAllocation() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~AllowAllocation() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  AllowAllocation(const AllowAllocation&) = delete;
  AllowAllocation(AllowAllocation&&) = delete;
  AllowAllocation& operator=(const AllowAllocation&) = delete;
  AllowAllocation& operator=(AllowAllocation&&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Runs `launch` with `device` current, and puts the name of `op` before any error.
void run_op(const char* op, const Device& device, const void* params,
            void (*launch)(const void* params, cudaStream_t stream));

}  // namespace tilewright::cuda

/// Exports `launch(params, stream)` as the CUDA kernel of the op `name`.
#define TILEWRIGHT_CUDA_ENTRY(name, Params, launch)                                                \
  extern "C" TILEWRIGHT_API void tilewright_cuda_##name(const void* untyped,                       \
                                                        const tilewright::Device& device) {        \
    tilewright::cuda::run_op(#name, device, untyped, [](const void* params, cudaStream_t stream) { \
      launch(*static_cast<const Params*>(params), stream);                                         \
    });                                                                                            \
  }
