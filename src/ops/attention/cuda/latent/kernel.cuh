// Attention in which many heads share wide keys: latent attention, dense or sparse. One group of
// warps loads, with a `Keys` that says where keys come from, and two multiply.
#pragma once

#include "cuda/scratch.cuh"
#include "ops/attention/cuda/latent/consumers.cuh"
#include "ops/attention/cuda/latent/line.cuh"
#include "ops/attention/cuda/latent/plan.cuh"
#include "ops/attention/cuda/latent/rows.cuh"

namespace tilewright::cuda {

/// One of a warp's rows of a task, which also starts on its way to L2.
TILEWRIGHT_DEVICE JoinedRow find_query(const LatentCall& call, const LatentTask& task, int warp) {
  const PagedAttentionParams& params = call.batch.params;
  const QueryRow row(call.batch, task.request, 0,
                     task.first_row + warp * kWarpKeys + lane_index() % kWarpKeys);
  if (!row.live) return {};
  const std::byte* const query = params.query.at(row.token, row.head);
#pragma unroll 1
  for (int byte = lane_index() / kWarpKeys * kSlabBytes; byte < 2 * params.keys.width;
       byte += 2 * kSlabBytes) {
    prefetch_to_l2(query + byte);
  }
  return {query, call.query_rope.at(row.token, row.head)};
}

template <class Keys>
TILEWRIGHT_DEVICE void load_tasks(const typename Keys::Call& call, LatentShared& shared, int warp) {
  Keys keys(call, shared, warp);
  unsigned number = 0;
  const auto publish = [&](const LatentTask& task) {
    shared.task_ring.wait_for_room(number);
    if (threadIdx.x == 0) shared.tasks[number % 2] = task;
  };
  const SplitTask split = walk_line(call, keys, [&](const LatentTask& task) TILEWRIGHT_INLINED {
    const JoinedRow query = find_query(call, task, warp);
    keys.prepare(task);
    publish(task);
    copy_joined(shared.queries, warp * kWarpKeys, kLatentChannels, query, 0,
                static_cast<int>(call.batch.params.keys.width), call.rope_width);
    arrive_after_copies(shared.task_ring.filled(number++));
    keys.load(task);
  });
  if (threadIdx.x == 0) call.splits[blockIdx.x] = split;
  publish({.tiles = LatentTask::kEnd});
  shared.task_ring.filled(number).arrive();
  finish_copies();
}

template <class T, class Keys>
__global__ void __launch_bounds__(kLatentThreads, 1)
    latent_attention(const __grid_constant__ typename Keys::Call call) {
  auto& shared = dynamic_shared<LatentShared>();
  if (threadIdx.x == 0) {
    shared.task_ring.initialize(kGroupWarps, 2 * kGroupWarps);
    shared.weight_ring.initialize(kGroupWarps, kGroupWarps);
    for (Ring<2>& ring : shared.key_rings) ring.initialize(kGroupWarps, kGroupWarps);
    call.maps.prefetch();
    fence_async_proxy();
  }
  __syncthreads();
  await_inputs();
  // A block starts with 168 registers for each thread.
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    shrink_registers<120>();
    load_tasks<Keys>(call, shared, warp);
  } else if (warp < 2 * kGroupWarps) {
    grow_registers<224>();
    for_each_task(shared, [&](const LatentTask& task, int tiles, LatentProgress& progress)
                              TILEWRIGHT_INLINED {
                                lead_task<T, Keys::kSkipsKeys>(call, shared, task, tiles, progress);
                              });
  } else {
    shrink_registers<160>();
    for_each_task(shared,
                  [&](const LatentTask& task, int tiles, LatentProgress& progress)
                      TILEWRIGHT_INLINED { follow_task<T>(call, shared, task, tiles, progress); });
  }
}

/// `call` has all but its scratch memory.
template <class T, class Keys>
void run_latent(typename Keys::Call call, cudaStream_t stream) {
  const int64_t blocks = int64_t{call.teams.value()} * call.team_size.value();
  ScratchLayout layout;
  const int64_t splits = layout.add(blocks * sizeof(SplitTask));
  const int64_t partials = layout.add(2 * blocks * call.part_rows * sizeof(LatentRow));
  const Scratch scratch(stream, layout.bytes());
  call.splits = reinterpret_cast<SplitTask*>(scratch.data() + splits);
  call.partials = reinterpret_cast<LatentRow*>(scratch.data() + partials);
  launch_kernel(latent_attention<T, Keys>,
                {.blocks = blocks, .threads = kLatentThreads, .shared_bytes = sizeof(LatentShared)},
                stream, call);
  merge_parts(call, stream);
}

}  // namespace tilewright::cuda
