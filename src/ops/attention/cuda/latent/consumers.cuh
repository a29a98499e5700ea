// The two groups of warps that multiply. The first finds each tile's weights, and hands them to the
// second. Each then sums one half of the values.
#pragma once

#include "ops/attention/cuda/latent/sums.cuh"

namespace tilewright::cuda {

/// What both groups count in step with the loaders and with each other.
struct LatentProgress {
  unsigned tasks = 0;
  unsigned tiles = 0;
  unsigned handed = 0;

  /// Of the current tile, in the halves' rings.
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned key_item(const LatentCall& call) const {
    return call.values_apart ? 2 * tiles : tiles;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned value_item(const LatentCall& call) const {
    return call.values_apart ? 2 * tiles + 1 : tiles;
  }
};

/// With `by_threads`, the tensor cores need a fence before they see it.
TILEWRIGHT_DEVICE void wait_for_part(const LatentShared& shared, int part, unsigned item,
                                     bool by_threads) {
  shared.key_rings[part].wait_for(item);
  if (by_threads) fence_async_proxy();
}

template <bool kSkipsKeys>
TILEWRIGHT_DEVICE bool comes_by_threads(const LatentCall& call, const LatentTask& task, int key) {
  // Only a task's ends can be parts of boxes.
  const bool is_inside = key >= task.keys.begin && key + kLatentKeys <= task.keys.end;
  return kSkipsKeys || !call.maps.valid || call.batch.params.keys.page_size % kBoxKeys != 0 ||
         !is_inside;
}

template <class T, class Part>
TILEWRIGHT_DEVICE void start_scores(float (&scores)[kLatentKeys / 2], const Part& queries,
                                    const Part& keys, bool adds) {
  const TileOperand left(queries);
  const TileOperand right(keys);
  begin_products();
#pragma unroll
  for (int byte = 0; byte < Part::kSlabs * kSlabBytes; byte += kDepthBytes) {
    group_multiply<T, kLatentKeys>(scores, left.at(0, byte), right.at(0, byte), adds || byte > 0);
  }
  end_products();
}

template <class T>
TILEWRIGHT_DEVICE void find_scores(float (&scores)[kLatentKeys / 2], const LatentCall& call,
                                   LatentShared& shared, const LatentProgress& progress,
                                   bool by_threads) {
  const unsigned item = progress.key_item(call);
  const LatentTile& keys = shared.keys[item % 2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    wait_for_part(shared, half, item, by_threads);
    start_scores<T>(scores, shared.queries.halves[half], keys.halves[half], half > 0);
  }
  if (call.has_rest) {
    wait_for_part(shared, LatentTile::kRest, progress.tiles, by_threads);
    start_scores<T>(scores, shared.queries.rest, keys.rest, true);
    wait_for_products<0>();
    shared.key_rings[LatentTile::kRest].release(progress.tiles);
  } else {
    wait_for_products<0>();
  }
  pin(scores);
}

/// `marks` has a bit for each key, from the lane's first on.
TILEWRIGHT_DEVICE void hide_marked(float (&scores)[kLatentKeys / 2], std::uint64_t marks) {
#pragma unroll
  for (int i = 0; i < kLatentKeys / 2; ++i) {
    if ((marks >> QueriesDown::key_of(i) & 1) != 0) scores[i] = -kInfinity;
  }
}

template <class Write>
TILEWRIGHT_DEVICE void hand_over(LatentShared& shared, LatentProgress& progress, float2 factors,
                                 const Write& write_weights) {
  shared.weight_ring.wait_for_room(progress.handed);
  write_weights();
  fence_async_proxy();
  shared.factors[threadIdx.x % kGroupThreads] = factors;
  shared.weight_ring.filled(progress.handed++).arrive();
}

/// The first group's second step, on prepared scores.
template <class T>
TILEWRIGHT_DEVICE void weigh_and_add(const LatentCall& call, LatentShared& shared,
                                     OnlineSoftmax<QueriesDown>& softmax,
                                     float (&scores)[kLatentKeys / 2], float2 factors,
                                     LatentSums<T, 0>& sums, LatentProgress& progress) {
  unsigned weights[kLatentKeys / 16][4];
  const auto weights_at = [&](int first) -> const unsigned* {
    float* const own = scores + first / 2;
    pin(scores);
    softmax.weigh<8>(own);
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[first / 16][i] = encode_pair<T>(own[2 * i], own[2 * i + 1]);
    pin(weights[first / 16]);
    return weights[first / 16];
  };
  const auto write_weights = [&] {
    const int row = static_cast<int>(threadIdx.x % kGroupThreads) / kWarp * 16 + lane_index() % 16;
#pragma unroll
    for (int i = 0; i < kLatentKeys / 16; ++i) {
      store_matrices(shared.weights.at(row, 2 * i + lane_index() / 16), bits_as<uint4>(weights[i]));
    }
  };
  sums.add(progress.value_item(call), weights_at,
           [&] { hand_over(shared, progress, factors, write_weights); });
}

template <class T, bool kSkipsKeys>
TILEWRIGHT_DEVICE void lead_task(const LatentCall& call, LatentShared& shared,
                                 const LatentTask& task, int tiles, LatentProgress& progress) {
  using Sums = LatentSums<T, 0>;
  Sums sums(call, shared);
  OnlineSoftmax<QueriesDown> softmax(call.batch, task.request, 0,
                                     task.first_row + Sums::thread() / kWarp * 16, task.keys);
  if (tiles == 0) shared.task_ring.release(progress.tasks);
  int key = from_lane(task.first_key(), 0);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile, ++progress.tiles, key += kLatentKeys) {
    float scores[kLatentKeys / 2];
    find_scores<T>(scores, call, shared, progress,
                   any_lane(comes_by_threads<kSkipsKeys>(call, task, key)));
    if (tile + 1 == tiles) shared.task_ring.release(progress.tasks);
    const auto skipped =
        kSkipsKeys ? *reinterpret_cast<const std::uint64_t*>(shared.skipped[progress.tiles % 2])
                   : 0;
    if (kSkipsKeys && call.values_apart) {
      shared.key_rings[0].release(progress.key_item(call));
      shared.key_rings[1].release(progress.key_item(call));
    }
    const bool moved = softmax.prepare(scores, key, false, [&] {
      if (skipped != 0) hide_marked(scores, skipped >> QueriesDown::lane_key());
    });
    const float2 factors = moved ? float2{softmax.factor(0), softmax.factor(1)} : float2{1, 1};
    if (moved) sums.rescale(factors);
    if (kSkipsKeys && call.values_apart) wait_for_part(shared, 0, progress.value_item(call), true);
    weigh_and_add(call, shared, softmax, scores, factors, sums, progress);
  }

  float factors[2] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const SoftmaxState total = softmax.total(row);
    if (task.part == LatentTask::kWhole) {
      factors[row] = call.finish(softmax.query(row), total, fragment_pair() == 0);
    } else if (LatentRow* const partial = sums.partial_row(task, row);
               partial != nullptr && fragment_pair() == 0) {
      partial->state = total;
    }
  }
  hand_over(shared, progress, {factors[0], factors[1]}, [] {});
  sums.store(task, {factors[0], factors[1]});
}

template <class T>
TILEWRIGHT_DEVICE void follow_task(const LatentCall& call, LatentShared& shared,
                                   const LatentTask& task, int tiles, LatentProgress& progress) {
  using Sums = LatentSums<T, 1>;
  Sums sums(call, shared);
  const auto take_factors = [&] {
    shared.weight_ring.wait_for(progress.handed);
    return shared.factors[Sums::thread()];
  };
  shared.task_ring.release(progress.tasks);
  const TileOperand weights(shared.weights);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile, ++progress.tiles) {
    wait_for_part(shared, 1, progress.value_item(call), true);  // It has time to spare here.
    const float2 factors = take_factors();
    if (any_lane(factors.x != 1 || factors.y != 1)) sums.rescale(factors);
    sums.add(
        progress.value_item(call), [&](int key) { return weights.at(0, key * sizeof(T)); }, [] {});
    shared.weight_ring.release(progress.handed++);
  }
  const float2 factors = take_factors();
  shared.weight_ring.release(progress.handed++);
  sums.store(task, factors);
}

/// Calls `attend(task, tiles, progress)` for each of the block's tasks.
template <class Attend>
TILEWRIGHT_DEVICE void for_each_task(LatentShared& shared, const Attend& attend) {
#pragma unroll 1
  for (LatentProgress progress;; ++progress.tasks) {
    shared.task_ring.wait_for(progress.tasks);
    fence_async_proxy();
    const LatentTask& task = shared.tasks[progress.tasks % 2];
    const int tiles = from_lane(task.tiles, 0);
    if (tiles == LatentTask::kEnd) return;
    attend(task, tiles, progress);
  }
}

}  // namespace tilewright::cuda
