// A warp's job in f32 arithmetic, for what the tensor cores cannot take exactly or cannot reach:
// f32 operands, two different 16-bit types, and rows that are not aligned vectors.
#pragma once

#include "ops/attention/cuda/decode/warp_job.cuh"

namespace tilewright::cuda {

class FmaEngine {
 public:
  static constexpr int kWidth = 128;
  static constexpr Scope kServes = Scope::kAll;

  static constexpr bool kUsesTensorCores = false;
  static constexpr int kWarpBytes = kWarpRows * sizeof(PartialRow<kWidth>);

  TILEWRIGHT_DEVICE explicit FmaEngine(const WarpMemory& memory)
      : results_(static_cast<PartialRow<kWidth>*>(memory.data)) {}

  TILEWRIGHT_DEVICE void run(const WarpJob& job) const {
    const auto& [batch, maps, request, keys, kv_head] = job.head;
    const auto token_in = [&](const PagedCache& cache, Slot slot) {
      return cache.element(slot.page, job.head.kv_head, slot.offset, 0);
    };
    OnlineSoftmax<KeysDown> softmax = job.softmax();
    float sums[kWidth / 4] = {};
    for (int key = job.next_shown<kServes>(keys.begin); key < keys.end;
         key = job.next_shown<kServes>(key + kBoxKeys)) {
      // The last key stands in for later ones, whose scores the softmax hides.
      const Slot slot = batch.slot_of(request, min(key + lane_index() % kBoxKeys, keys.end - 1));
      float scores[4] = {};
      add_scores(scores, job, token_in(batch.params.keys, slot));
      if (job.prepare<kServes>(softmax, scores, key)) softmax.rescale(sums);
      softmax.weigh<4>(scores);
      add_values(sums, scores, job, token_in(batch.params.values, slot),
                 min(keys.end - key, kBoxKeys));
    }
    save_rows<kQuad>(results_, softmax, sums);
  }

 private:
  TILEWRIGHT_DEVICE static Values<kQuad> load(const std::byte* row, DType dtype, int64_t width,
                                              int channel) {
    return load_values<kQuad>(row + channel * size_of(dtype), dtype, width - channel);
  }

  // A lane's channels of a value in a classic page, where they are a page's length apart.
  template <int kRuns>
  TILEWRIGHT_DEVICE static void gather(Values<kQuad> (&runs)[kRuns], const PagedCache& cache,
                                       const std::byte* value, int first_channel) {
    visit_float_or_float8(cache.dtype(), [&]<class T>() {
      const T* const first = reinterpret_cast<const T*>(value) + first_channel * cache.page_size;
      const int count = static_cast<int>(cache.width) - first_channel;
      Chunk<T, kQuad> chunks[kRuns] = {};
#pragma unroll
      for (int i = 0; i < kRuns * kQuad; ++i) {
        const int channel = i / kQuad * 8 * kQuad + i % kQuad;
        const int byte = i % kQuad * sizeof(T);
        const auto* const source = reinterpret_cast<const BitsOf<T>*>(first);
        const unsigned bits = channel < count ? source[channel * cache.page_size] : 0;
        chunks[i / kQuad].words[byte / 4] |= bits << byte % 4 * 8;
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) runs[run] = decode(chunks[run]);
    });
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
    // In a classic page, the other keys' vectors lie between each of a key's and the next.
    const int64_t gap = job.head.batch.is_classic ? (params.keys.page_size - 1) * kVectorBytes : 0;
#pragma unroll 1
    for (int channel = 0; channel < width; channel += kQuad) {
      const int64_t skipped = channel * size_of(params.keys.dtype()) / kVectorBytes * gap;
      Values<kQuad> queries[2];
      Values<kQuad> keys[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        keys[i] = load(key_rows[i] + skipped, params.keys.dtype(), width, channel);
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
      const int channel = job.first_value + fragment_row() * kQuad;
      if (job.head.batch.is_classic) {
        gather(runs, cache, row, channel);
      } else {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          runs[run] = load(row, cache.dtype(), cache.width, channel + 8 * run * kQuad);
        }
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
