// A group of warps that takes 64 rows through a task.
//
// The softmax takes about half as long as the products, and must hide behind them. So a group
// starts the next tile's scores together with this tile's values, and weighs those scores while
// the values run. The two groups take turns to start, so one's products also cover the other's
// softmax.
#pragma once

#include "ops/attention/cuda/output.cuh"
#include "ops/attention/cuda/prefill/layout.cuh"

namespace tilewright::cuda {

template <class Layout>
class PrefillConsumer {
 public:
  TILEWRIGHT_DEVICE PrefillConsumer(const PrefillCall& call, typename Layout::Shared& shared)
      : call_(call), batch_(call.batch), shared_(shared), warp_(warp_index() - kGroupWarps) {}

  TILEWRIGHT_DEVICE void run() {
    if (group() == 1) pass_turn();
    for (unsigned number = 0;; ++number) {
      shared_.task_ring.wait_for(number);
      const PrefillTask& task = shared_.tasks[number % 2];
      if (task.tiles == 0) break;
      attend(task, number);
    }
    if (group() == 0) take_turn();
  }

 private:
  using Operand = typename Layout::Operand;
  using Softmax = OnlineSoftmax<QueriesDown>;
  static constexpr int kKeys = Layout::kKeys;
  static constexpr int kWidth = Layout::kWidth;
  static constexpr int kDepth = kDepthBytes / sizeof(Operand);
  static constexpr int kScores = kKeys / 2;
  static constexpr int kWeightWords = kKeys / kDepth * 4;
  /// fp8 products keep about 14 bits of a sum, so this often it moves to a true f32.
  static constexpr int kTilesPerFlush = 8;

  [[nodiscard]] TILEWRIGHT_DEVICE int group() const { return warp_ / kGroupWarps; }
  TILEWRIGHT_DEVICE void take_turn() const {
    sync_at<2 * kGroupThreads>(kFirstTurnBarrier + group());
  }
  TILEWRIGHT_DEVICE void pass_turn() const {
    arrive_at<2 * kGroupThreads>(kFirstTurnBarrier + 1 - group());
  }

  TILEWRIGHT_DEVICE void attend(const PrefillTask& task, unsigned number) {
    auto& keys = shared_.key_ring;
    auto& values = shared_.value_ring;
    by_rows_ = any_lane(Boxes::any_by_rows(task.head(call_)));
    const TileOperand queries(shared_.queries[number % Layout::kQuerySlots]);
    wait_for(keys, item_);
    start_scores(queries, item_);
    const int tiles = from_lane(task.tiles, 0);
    const int first_key = from_lane(task.first_key, 0);
    Softmax softmax(batch_, task.request, task.kv_head, task.first_row + warp_ * 16,
                    {0, kMaxAttentionIndex});
    float flushed_factors[2] = {};
    wait_for_products<0>();
    pin(scores_);
    keys.release(item_);
    softmax.prepare(scores_, first_key);
    softmax.weigh<kScores>(scores_);
    round_weights();
    wait_for(values, item_);
    bool has_sums = false;

#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile, ++item_) {
      const bool flushes = Layout::kFloat8 && tile % kTilesPerFlush == 0;
      wait_for(keys, item_ + 1);
      take_turn();
      start_scores(queries, item_ + 1);
      start_values(has_sums);
      pass_turn();
      wait_for_products<1>();
      pin(scores_);
      keys.release(item_ + 1);
      const bool moved = softmax.prepare(scores_, first_key + tile * kKeys, flushes);
      softmax.weigh<kScores / 2>(scores_);
      pin(scores_);
      // The values end about now, which frees the weights' registers in time for rounding to hide
      // among the other exponentials. This wait is a branch, so the assembler keeps that order.
      wait_for(values, item_ + 1);
      wait_for_products<0>();
      pin(sums_);
      values.release(item_);
      if (moved) [[unlikely]] {
        softmax.rescale(sums_);
        if constexpr (Layout::kFloat8) flush(tile, softmax, flushed_factors);
      }
      has_sums = !flushes;
      pin(scores_);
      softmax.weigh<kScores / 2>(scores_ + kScores / 2);
      round_weights();
    }

    shared_.task_ring.release(number);
    start_values(has_sums);
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factors[row] =
          finish_row(batch_.params, softmax.query(row), softmax.total(row), fragment_pair() == 0);
    }
    wait_for_products<0>();
    pin(sums_);
    values.release(item_++);
    if constexpr (Layout::kFloat8) {
      if (tiles > kTilesPerFlush) add_flushed(flushed_factors);
    }
    visit_output(batch_.params, [&]<class T>() {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        write_row(RowOutput<T, true>(batch_.params, softmax.query(row), factors[row]), row);
      }
    });
  }

  TILEWRIGHT_DEVICE void wait_for(const Ring<Layout::kSlots>& ring, unsigned item) const {
    ring.wait_for(item);
    if (by_rows_) fence_async_proxy();
  }

  TILEWRIGHT_DEVICE void start_scores(const TileOperand& queries, unsigned item) {
    const TileOperand keys(shared_.keys[item % Layout::kSlots]);
    const int row = group() * kGroupRows;
    begin_products();
#pragma unroll
    for (int byte = 0; byte < Layout::kRowBytes; byte += kDepthBytes) {
      group_multiply<Operand, kKeys>(scores_, queries.at(row, byte), keys.at(0, byte), byte > 0);
    }
    end_products();
  }

  TILEWRIGHT_DEVICE void start_values(bool adds) {
    constexpr int kColumns = std::min(kWidth, 128);
    const TileOperand values(shared_.values[item_ % Layout::kSlots]);
    begin_products();
#pragma unroll
    for (int key = 0; key < kKeys; key += kDepth) {
#pragma unroll
      for (int channel = 0; channel < kWidth; channel += kColumns) {
        group_multiply_down<Operand, kColumns>(
            sums_ + channel / 2, weights_ + key / kDepth * 4,
            Layout::kFloat8 ? values.at(channel, key) : values.at(key, channel * sizeof(Operand)),
            adds || key > 0);
      }
    }
    end_products();
  }

  TILEWRIGHT_DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < kWeightWords; ++i) {
      if constexpr (Layout::kFloat8) {
        const float* const low = scores_ + i / 2 * 8 + i % 2 * 2;
        weights_[i] = encode<Operand>(Values<4>{low[0], low[1], low[4], low[5]}).words[0];
      } else {
        weights_[i] = encode_pair<Operand>(scores_[2 * i], scores_[2 * i + 1]);
      }
    }
    pin(weights_);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Chunk<float, 4>& flushed(int i) const {
    return shared_.totals[i / 4][threadIdx.x - kGroupThreads];
  }

  // `factors` are what the flushed sums of each row have yet to be multiplied by.
  TILEWRIGHT_DEVICE void flush(int tile, const Softmax& softmax, float (&factors)[2]) {
    factors[0] *= softmax.factor(0);
    factors[1] *= softmax.factor(1);
    if (tile % kTilesPerFlush != 0) return;
    if (tile > kTilesPerFlush) add_flushed(factors);
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      flushed(i) = encode<float>(generate<4>([&](int j) { return sums_[i + j]; }));
    }
    factors[0] = factors[1] = 1;
  }

  TILEWRIGHT_DEVICE void add_flushed(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      const auto earlier = decode(flushed(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums_[i + j] = fmaf(earlier[j], factors[QueriesDown::row_of(j)], sums_[i + j]);
      }
    }
  }

  // Of each 16 columns a thread has two pairs, 8 apart, and narrow formats want them adjacent.
  template <class T>
  TILEWRIGHT_DEVICE void write_row(const RowOutput<T, true>& output, int row) const {
    const int pair = fragment_pair();
#pragma unroll
    for (int channel = 0; channel < kWidth; channel += 16) {
      const float* const low = sums_ + channel / 2 + 2 * row;
      const float* const high = low + 4;
      if constexpr (Layout::kFloat8) {
        output.write(channel + kQuad * pair, Values<kQuad>{low[0], high[0], low[1], high[1]});
      } else if constexpr (sizeof(T) > 1) {
        output.write(channel + 2 * pair, Values<2>{low[0], low[1]});
        output.write(channel + 8 + 2 * pair, Values<2>{high[0], high[1]});
      } else {
        const bool odd = pair % 2 == 1;
        const float first = __shfl_xor_sync(kAllLanes, odd ? low[0] : high[0], 1);
        const float second = __shfl_xor_sync(kAllLanes, odd ? low[1] : high[1], 1);
        output.write(channel + pair % 2 * 8 + pair / 2 * kQuad,
                     odd ? Values<kQuad>{first, second, high[0], high[1]}
                         : Values<kQuad>{low[0], low[1], first, second});
      }
    }
  }

  const PrefillCall& call_;
  const AttentionBatch& batch_;
  typename Layout::Shared& shared_;
  int warp_;
  unsigned item_ = 0;  // The tile whose values come next.
  bool by_rows_ = false;
  float scores_[kScores];
  unsigned weights_[kWeightWords];
  float sums_[kWidth / 2] = {};
};

}  // namespace tilewright::cuda
