// One group of warps' half of the sums of values, and how they leave.
#pragma once

#include "ops/attention/cuda/latent/layout.cuh"

namespace tilewright::cuda {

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

}  // namespace tilewright::cuda
