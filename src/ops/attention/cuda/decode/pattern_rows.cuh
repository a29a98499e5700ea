// Block sparsity for a warp's rows: which keys to pass over, and which scores to hide.
#pragma once

#include "ops/attention/cuda/boxes.cuh"
#include "ops/attention/cuda/softmax.cuh"

namespace tilewright::cuda {

/// It lives in shared memory, so that calls without a pattern spend no registers on it.
template <int kRows>
class PatternRows {
 public:
  /// By a whole warp, for the rows of `group` from `first_row` on.
  TILEWRIGHT_DEVICE void start(const CacheHead& head, int group, int first_row) {
    const AttentionBatch& batch = head.batch;
    if (!batch.has_pattern) [[likely]] {
      return;
    }
    if (lane_index() < kRows) {
      const QueryRow query(batch, head.request, group, first_row + lane_index());
      const int block = max(head.request.position_of(query.token), 0) / batch.pattern_block;
      rows_[lane_index()] = {
          .phase = static_cast<int>(batch.params.phase_of(query.head, head.kv_head)),
          .first_local = block + 1 - static_cast<int>(batch.params.pattern.local_blocks)};
    }
    __syncwarp();
  }

  /// The first key from `key` on that any row is shown. The whole warp calls this.
  [[nodiscard]] TILEWRIGHT_DEVICE int next_shown(const AttentionBatch& batch, int key) const {
    if (!batch.has_pattern) [[likely]] {
      return key;
    }
    const int block = key / batch.pattern_block;
    const int next = __reduce_min_sync(kAllLanes, next_block(batch, lane_index() % kRows, block));
    return max(key, next * batch.pattern_block.value());
  }

  template <int kCount>
  TILEWRIGHT_DEVICE void hide(const AttentionBatch& batch, float (&scores)[kCount],
                              int first_key) const {
    if (!batch.has_pattern) [[likely]] {
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int key = first_key + KeysDown::lane_key() + KeysDown::key_of(i);
      const int block = key / batch.pattern_block;
      const int row = KeysDown::lane_row(KeysDown::row_of(i));
      if (next_block(batch, row, block) != block) scores[i] = -kInfinity;
    }
  }

 private:
  struct Row {
    int phase;
    int first_local;
  };

  [[nodiscard]] TILEWRIGHT_DEVICE int next_block(const AttentionBatch& batch, int row,
                                                 int block) const {
    const auto [phase, first_local] = rows_[row];
    const int past = (block + phase) % batch.pattern_stride;
    const int stripe = past == 0 ? block : block + batch.pattern_stride.value() - past;
    return min(stripe, max(block, first_local));
  }

  Row rows_[kRows];
};

}  // namespace tilewright::cuda
