#include "cuda/guard.cuh"

#include <atomic>
#include <iomanip>

#include "core/checks.h"
#include "cuda/device.cuh"

namespace tilewright::cuda {
namespace {

std::atomic<Guard::Fault*> allocated_fault;

Guard::Fault* allocate_fault() {
  const AllowAllocation allow;
  Guard::Fault* fault = nullptr;
  check(cudaHostAlloc(&fault, sizeof(*fault), cudaHostAllocPortable | cudaHostAllocMapped));
  *fault = {};
  allocated_fault = fault;
  return fault;
}

Guard::Fault* shared_fault() {
  static Guard::Fault* const fault = allocate_fault();
  return fault;
}

}  // namespace

Guard::Guard(const char* rule) : fault_(shared_fault()), rule_(rule) {}

void Guard::raise_pending() {
  Fault* const fault = allocated_fault;
  if (fault == nullptr) return;
  const std::atomic_ref pending(fault->rule);
  if (pending.load() == nullptr) return;
  if (const char* rule = pending.exchange(nullptr)) {
    throw ValueError(text("an earlier call on the GPU was wrong: ", rule, ", got ",
                          std::setprecision(15), fault->value));
  }
}

extern "C" TILEWRIGHT_API void tilewright_cuda_check_faults(const void* /*params*/,
                                                            const Device& /*device*/) {
  Guard::raise_pending();
}

}  // namespace tilewright::cuda
