// Answers `cuda_obstacle` without creating a context on the GPU.
#include "cuda/launch.cuh"

extern "C" TILEWRIGHT_API const char* tilewright_cuda_probe(const void* /*params*/,
                                                            const tilewright::Device& device) {
  int major = 0;
  cudaError_t status =
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index);
  if (status == cudaErrorInsufficientDriver) return "no NVIDIA driver for CUDA 13 was found";
  if (status == cudaSuccess && major != 9) status = cudaErrorNoKernelImageForDevice;
  return tilewright::cuda::describe(status);
}
