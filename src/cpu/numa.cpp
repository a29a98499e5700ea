// Calls the kernel directly: libnuma would be a dependency for two system calls.
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "core/checks.h"
#include "tilewright/runtime.h"

namespace tilewright {
namespace {

constexpr int64_t kMaxNodes = 1024;
constexpr int64_t kMaskBits = kMaxNodes + 1;  // The kernel ignores the last bit that it is told of.

using NodeMask = std::array<std::uint64_t, kMaxNodes / 64>;

}  // namespace

std::string bind_memory(const Tensor& nodes) {
  const Checks checks("bind_memory");
  Argument(Checks("bind_memory"), "nodes", nodes).integer();
  checks.require(nodes.device.kind == DeviceKind::kCpu, "nodes", "be on the CPU", "a GPU");
  const IntegerGrid numbers(nodes);
  if (!numbers) return "";
  NodeMask chosen{};
  for (int64_t i = 0; i < numbers.count(); ++i) {
    checks.require(numbers[i] >= 0 && numbers[i] < kMaxNodes, "nodes", "be 0 to 1023", numbers[i]);
    chosen[numbers[i] / 64] |= std::uint64_t{1} << numbers[i] % 64;
  }

  // A policy belongs to a thread, and passes only to threads that it starts later.
  const int mode = numbers.count() == 1 ? MPOL_BIND : MPOL_INTERLEAVE;
  std::atomic<int> failure = 0;
#pragma omp parallel
  if (syscall(SYS_set_mempolicy, mode, chosen.data(), kMaskBits) != 0) failure = errno;

  NodeMask others{};
  if (failure == 0 && syscall(SYS_get_mempolicy, nullptr, others.data(), kMaskBits, nullptr,
                              MPOL_F_MEMS_ALLOWED) == 0) {
    for (std::size_t word = 0; word < others.size(); ++word) others[word] &= ~chosen[word];
    const bool moves = others != NodeMask{};
    if (moves && syscall(SYS_migrate_pages, 0, kMaskBits, others.data(), chosen.data()) < 0) {
      failure = errno;
    }
  }
  // A kernel without NUMA has one node, so there is nothing to do.
  return failure == 0 || failure == ENOSYS ? "" : std::generic_category().message(failure);
}

}  // namespace tilewright
