// Parallel loops on the process's OpenMP runtime, which PyTorch shares.
#pragma once

#include <algorithm>

#include "core/common.h"

namespace tilewright::cpu {

enum class Schedule : std::uint8_t {
  /// Worker w runs the w-th share of the tasks, so it meets the same memory on every call. When
  /// done, it helps its next few neighbours.
  kAffine,
  /// Workers take the next task as they come free. For tasks of unequal cost, largest first.
  kDynamic,
};

/// How many workers `work` can keep busy if each needs at least `grain` of it. At least 1.
int workers_for(int64_t work, int64_t grain);

/// The untyped form of `parallel_for`, which keeps OpenMP out of the kernel sources.
void run_tasks(int64_t tasks, int workers, Schedule schedule, const void* context,
               void (*body)(const void* context, int64_t task, int worker));

/// Calls `body(task, worker)` once for each task, with worker < `workers`. It must not throw.
template <class Body>
void parallel_for(int64_t tasks, int workers, Schedule schedule, const Body& body) {
  run_tasks(tasks, workers, schedule, &body, [](const void* context, int64_t task, int worker) {
    (*static_cast<const Body*>(context))(task, worker);
  });
}

/// Calls `body(range, worker)` for consecutive ranges that together cover `count` equal items.
template <class Body>
void parallel_ranges(int64_t count, int workers, const Body& body) {
  constexpr int64_t kPiecesPerWorker = 4;  // Leaves something for an early finisher to take.
  const int64_t pieces = std::min(count, workers == 1 ? 1 : workers * kPiecesPerWorker);
  parallel_for(pieces, workers, Schedule::kAffine,
               [&](int64_t piece, int worker) { body(share_of(count, pieces, piece), worker); });
}

}  // namespace tilewright::cpu
