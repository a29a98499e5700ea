// A warp's job in f32 arithmetic, for what the tensor cores cannot take exactly or cannot reach:
// f32 operands, two different 16-bit types, and rows that are not aligned vectors.
#pragma once

#include "ops/attention/cuda/decode/warp_job.cuh"

namespace tilewright::cuda {

class FmaEngine {
 public:
  static constexpr int kWidth = 128;

  static constexpr bool kUsesTensorCores = false;
  static constexpr int kWarpBytes = kWarpRows * sizeof(PartialRow<kWidth>);

  TILEWRIGHT_DEVICE explicit FmaEngine(const WarpMemory& memory)
      : results_(static_cast<PartialRow<kWidth>*>(memory.data)) {}

  TILEWRIGHT_DEVICE void run(const WarpJob& job) const {
    const auto& [batch, maps, request, keys, kv_head] = job.head;
    OnlineSoftmax<KeysDown> softmax = job.softmax();
    float sums[kWidth / 4] = {};
    for (int key = keys.begin; key < keys.end; key += kBoxKeys) {
      // The last key stands in for later ones, whose scores the softmax hides.
      const Slot slot = batch.slot_of(request, min(key + lane_index() % kBoxKeys, keys.end - 1));
      float scores[4] = {};
      add_scores(scores, job, batch.params.keys.row(slot.page, kv_head, slot.offset));
      if (softmax.prepare(scores, key)) softmax.rescale(sums);
      softmax.weigh<4>(scores);
      add_values(sums, scores, job, batch.params.values.row(slot.page, kv_head, slot.offset),
                 min(keys.end - key, kBoxKeys));
    }
    save_rows<kQuad>(results_, softmax, sums);
  }

 private:
  TILEWRIGHT_DEVICE static Values<kQuad> load(const std::byte* row, DType dtype, int64_t width,
                                              int channel) {
    return load_values<kQuad>(row + channel * size_of(dtype), dtype, width - channel);
  }

  // Lane i has the address of key i of the block in `own_key`.
  TILEWRIGHT_DEVICE static void add_scores(float (&scores)[4], const WarpJob& job,
                                           const std::byte* own_key) {
    const PagedAttentionParams& params = job.head.batch.params;
    const int64_t width = params.keys.width;
    const std::byte* const query_rows[] = {job.query(KeysDown::lane_row(0)),
                                           job.query(KeysDown::lane_row(1))};
    const std::byte* const key_rows[] = {from_lane(own_key, fragment_row()),
                                         from_lane(own_key, fragment_row() + 8)};
#pragma unroll 1
    for (int channel = 0; channel < width; channel += kQuad) {
      Values<kQuad> queries[2];
      Values<kQuad> keys[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        keys[i] = load(key_rows[i], params.keys.dtype(), width, channel);
        queries[i] = load(query_rows[i], params.query.dtype, width, channel);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float part = 0;  // Short sums first, which halves the error of long rows.
#pragma unroll
        for (int j = 0; j < kQuad; ++j) part = fmaf(keys[i / 2][j], queries[i % 2][j], part);
        scores[i] += part;
      }
    }
  }

  TILEWRIGHT_DEVICE static void add_values(float (&sums)[kWidth / 4], const float (&weights)[4],
                                           const WarpJob& job, const std::byte* own_value,
                                           int count) {
    constexpr int kRuns = kWidth / (8 * kQuad);
    const PagedCache& cache = job.head.batch.params.values;
#pragma unroll 1
    for (int key = 0; key < count; ++key) {
      const std::byte* const row = from_lane(own_value, key);
      Values<kQuad> runs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int channel = job.first_value + (8 * run + fragment_row()) * kQuad;
        runs[run] = load(row, cache.dtype(), cache.width, channel);
      }
      const int holder = key % 8 * 4 + fragment_pair();
      const float pair[] = {from_lane(key < 8 ? weights[0] : weights[2], holder),
                            from_lane(key < 8 ? weights[1] : weights[3], holder)};
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        sums[i] = fmaf(runs[i / 2 / kQuad][i / 2 % kQuad], pair[i % 2], sums[i]);
      }
    }
  }

  PartialRow<kWidth>* results_;
};

}  // namespace tilewright::cuda
