#include "cpu/threads.h"

#include <omp.h>

#include <atomic>
#include <vector>

#include "tilewright/runtime.h"

namespace tilewright {

int thread_count() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

namespace cpu {
namespace {

// Looking at every other worker's queue would cost a cache miss each, on a hundred cores.
constexpr int kQueuesVisited = 4;

struct alignas(kCacheLine) Queue {
  int64_t taken = 0;
};

}  // namespace

int workers_for(int64_t work, int64_t grain) {
  if (work < 2 * grain) return 1;
  return static_cast<int>(std::min<int64_t>(work / grain, thread_count()));
}

void run_tasks(int64_t tasks, int workers, Schedule schedule, const void* context,
               void (*body)(const void* context, int64_t task, int worker)) {
  if (workers <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(context, task, 0);
    return;
  }
  thread_local std::vector<Queue> storage;
  storage.assign(workers, Queue{});
  Queue* const queues = storage.data();

  // The whole team starts even if few work: libgomp ends the threads that a region leaves out.
#pragma omp parallel
  {
    const int worker = omp_get_thread_num();
    const int active = std::min(workers, omp_get_num_threads());
    const int queue_count = schedule == Schedule::kAffine ? active : 1;
    const int visits = worker < active ? std::min(queue_count, kQueuesVisited) : 0;
    for (int visit = 0; visit < visits; ++visit) {
      const int queue = (worker + visit) % queue_count;
      const Range share = share_of(tasks, queue_count, queue);
      const std::atomic_ref taken(queues[queue].taken);
      while (taken.load(std::memory_order_relaxed) < share.size()) {
        const int64_t task = share.begin + taken.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) body(context, task, worker);
      }
    }
  }
}

}  // namespace cpu
}  // namespace tilewright
