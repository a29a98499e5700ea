#include "cuda/device.cuh"

#include <map>
#include <mutex>
#include <string>

#include "cuda/guard.cuh"

namespace tilewright::cuda {
namespace {

class CurrentDevice {
 public:
  explicit CurrentDevice(int index) : previous_(current_device()), switches_(index != previous_) {
    if (switches_) check(cudaSetDevice(index));
  }
  ~CurrentDevice() {
    if (switches_) cudaSetDevice(previous_);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice(CurrentDevice&&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  CurrentDevice& operator=(CurrentDevice&&) = delete;

 private:
  int previous_;
  bool switches_;
};

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorInsufficientDriver) throw Error("no NVIDIA driver for CUDA 13 was found");
  if (status == cudaErrorNoKernelImageForDevice) {
    throw Error("the CUDA kernels need a Hopper GPU (compute capability 9.0)");
  }
  throw Error(cudaGetErrorString(status));
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index));
  return index;
}

void allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits[{current_device(), kernel}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

int multiprocessor_count() {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()));
  return count;
}

void run_op(const char* op, const Device& device, const void* params,
            void (*launch)(const void* params, cudaStream_t stream)) {
  try {
    Guard::raise_pending();
    const CurrentDevice current(device.index);
    launch(params, static_cast<cudaStream_t>(device.stream));
  } catch (const ValueError& error) {
    throw ValueError(std::string(op) + ": " + error.what());
  } catch (const Error& error) {
    throw Error(std::string(op) + ": " + error.what());
  }
}

/// Answers `cuda_obstacle` without creating a context on the GPU.
extern "C" TILEWRIGHT_API void tilewright_cuda_check_device(const void* /*params*/,
                                                            const Device& device) {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index));
  if (major != 9) check(cudaErrorNoKernelImageForDevice);
}

}  // namespace tilewright::cuda
