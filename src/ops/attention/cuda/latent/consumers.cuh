// The two groups of warps that multiply. The first finds each tile's weights, and hands them to the
// second. Each then sums one half of the values.
#pragma once

#include "ops/attention/cuda/latent/layout.cuh"

namespace tilewright::cuda {

/// `group_multiply_down`, with `left` in a tile.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply_down(SumOf<T>* sums, std::uint64_t left, std::uint64_t right,
                                           bool adds) {
  TILEWRIGHT_WGMMA(TILEWRIGHT_IN_TILE, ", 0, 1", "l"(left), "l"(right))
}

/// What both groups do: sum the values of half `kHalf`, and store those sums.
template <class T, int kHalf>
class LatentSums {
 public:
  TILEWRIGHT_DEVICE LatentSums(const LatentCall& call, LatentShared& shared)
      : call_(call), shared_(shared) {}

  TILEWRIGHT_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }
  /// Of the thread's two, in the task.
  TILEWRIGHT_DEVICE static int row_of(int row) {
    return thread() / kWarp * 16 + QueriesDown::lane_row(row);
  }

  TILEWRIGHT_DEVICE void rescale(float2 factors) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums_[i] *= QueriesDown::row_of(i) == 0 ? factors.x : factors.y;
  }

  /// The values are item `item` of the half's ring. `weights_at(key)` makes the left operand for 16
  /// keys while those before them multiply, and `meanwhile()` runs beside the last.
  template <class WeightsAt, class Meanwhile>
  TILEWRIGHT_DEVICE void add(unsigned item, const WeightsAt& weights_at,
                             const Meanwhile& meanwhile) {
    const TileOperand values(shared_.keys[item % 2].halves[kHalf]);
    pin(sums_);
#pragma unroll
    for (int key = 0; key < kLatentKeys; key += 16) {
      const auto weights = weights_at(key);
      begin_products();
      group_multiply_down<T, kHalfChannels>(sums_, weights, values.at(key, 0), true);
    }
    end_products();
    meanwhile();
    wait_for_products<0>();
    pin(sums_);
    shared_.key_rings[kHalf].release(item);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE LatentRow* partial_row(const LatentTask& task, int row) const {
    const bool live = task.first_row + row_of(row) < task.request.rows;
    return live ? call_.partials + task.part * call_.part_rows + row_of(row) : nullptr;
  }

  /// `factors` turn a whole task's sums into its results.
  TILEWRIGHT_DEVICE void store(const LatentTask& task, float2 factors) const {
    const PagedAttentionParams& params = call_.batch.params;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const QueryRow query(call_.batch, task.request, 0, task.first_row + row_of(row));
      const float factor = row == 0 ? factors.x : factors.y;
      if (task.part != LatentTask::kWhole) {
        LatentRow* const partial = partial_row(task, row);
        if (partial == nullptr) continue;
        for_each_pair(row, [&](int channel, const Values<2>& pair) {
          store_chunk(reinterpret_cast<float*>(partial->sums) + channel, encode<float>(pair));
        });
      } else if (call_.has_plain_out) {
        write(RowOutput<T, true>(params, query, factor), row);
      } else {
        visit_float(params.out.dtype,
                    [&]<class Out>() { write(RowOutput<Out, false>(params, query, factor), row); });
      }
    }
  }

 private:
  static constexpr int kCount = kHalfChannels / 2;

  template <class Visit>
  TILEWRIGHT_DEVICE void for_each_pair(int row, const Visit& visit) const {
#pragma unroll
    for (int i = 2 * row; i < kCount; i += 4) {
      visit(kHalf * kHalfChannels + i / 4 * 8 + 2 * fragment_pair(),
            Values<2>{sums_[i], sums_[i + 1]});
    }
  }

  template <class Output>
  TILEWRIGHT_DEVICE void write(const Output& output, int row) const {
    for_each_pair(row, [&](int channel, const Values<2>& pair) { output.write(channel, pair); });
  }

  const LatentCall& call_;
  LatentShared& shared_;
  float sums_[kCount] = {};
};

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

/// Threads may have written what the tensor cores read next.
TILEWRIGHT_DEVICE void wait_for_part(const LatentShared& shared, int part, unsigned item) {
  shared.key_rings[part].wait_for(item);
  fence_async_proxy();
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
                                   LatentShared& shared, const LatentProgress& progress) {
  const unsigned item = progress.key_item(call);
  const LatentTile& keys = shared.keys[item % 2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    wait_for_part(shared, half, item);
    start_scores<T>(scores, shared.queries.halves[half], keys.halves[half], half > 0);
  }
  if (call.has_rest) {
    wait_for_part(shared, LatentTile::kRest, progress.tiles);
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

template <class T, bool kSkipsKeys>
TILEWRIGHT_DEVICE void lead_task(const LatentCall& call, LatentShared& shared,
                                 const LatentTask& task, int tiles, LatentProgress& progress) {
  using Sums = LatentSums<T, 0>;
  Sums sums(call, shared);
  OnlineSoftmax<QueriesDown> softmax(call.batch, task.request, 0,
                                     task.first_row + Sums::thread() / kWarp * 16, task.keys);
  const auto hand_over = [&](float2 factors, const auto& write_weights) {
    shared.weight_ring.wait_for_room(progress.handed);
    write_weights();
    shared.factors[Sums::thread()] = factors;
    shared.weight_ring.filled(progress.handed++).arrive();
  };
  if (tiles == 0) shared.task_ring.release(progress.tasks);
  int key = from_lane(task.first_key(), 0);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile, ++progress.tiles, key += kLatentKeys) {
    float scores[kLatentKeys / 2];
    find_scores<T>(scores, call, shared, progress);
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
    if (kSkipsKeys && call.values_apart) wait_for_part(shared, 0, progress.value_item(call));
    unsigned weights[kLatentKeys / 16][4];
    const auto weights_at = [&](int first) -> const unsigned* {
      float* const own = scores + first / 2;
      pin(scores);
      softmax.weigh<8>(own);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights[first / 16][i] = encode_pair<T>(own[2 * i], own[2 * i + 1]);
      pin(weights[first / 16]);
      return weights[first / 16];
    };
    const auto write_weights = [&] {
      const int row = Sums::thread() / kWarp * 16 + lane_index() % 16;
#pragma unroll
      for (int i = 0; i < kLatentKeys / 16; ++i) {
        store_matrices(shared.weights.at(row, 2 * i + lane_index() / 16),
                       bits_as<uint4>(weights[i]));
      }
    };
    sums.add(progress.value_item(call), weights_at, [&] { hand_over(factors, write_weights); });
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
  hand_over({factors[0], factors[1]}, [] {});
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
    shared.key_rings[1].wait_for(progress.value_item(call));
    const float2 factors = take_factors();
    fence_async_proxy();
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
