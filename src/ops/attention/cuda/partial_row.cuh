// Results over some of a row's keys, and how they add up.
#pragma once

#include "ops/attention/cuda/output.cuh"

namespace tilewright::cuda {

/// A row's result over some of its keys.
template <int kWidth>
struct alignas(kVectorBytes) PartialRow {
  Chunk<float, kQuad> sums[kWidth / kQuad];
  SoftmaxState state;
};

/// One thread's share of a row.
struct RowQuad {
  SoftmaxState state = SoftmaxState::empty();
  Values<kQuad> sums{};
};

/// Of `parts` rows that are `stride` bytes apart. Each half of a warp is in one row, and its lanes
// share out the states.
template <class Row>
TILEWRIGHT_DEVICE RowQuad merge_rows(const Row* first, unsigned stride, int parts, int quad) {
  constexpr int kTogether = kWarp / 2;
  const int lane = lane_index() % kTogether;
  RowQuad total;
#pragma unroll 1
  for (int done = 0; done < parts; done += kTogether) {
    const auto part = [&](int index) {
      const auto* const bytes = reinterpret_cast<const std::byte*>(first);
      return reinterpret_cast<const Row*>(bytes + (done + index) * stride);
    };
    const SoftmaxState own = done + lane < parts ? part(lane)->state : SoftmaxState::empty();
    Chunk<float, kQuad> sums[kTogether] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (done + i < parts) sums[i] = part(i)->sums[quad];
    }
    const float kept =
        total.state.move_to(fmaxf(total.state.reference, max_over(own.reference, kTogether)));
    const float own_factor = total.state.factor_for(own);
    total.state.weight += sum_over(own.weight * own_factor, kTogether);
    total.sums = generate<kQuad>([&](int j) { return total.sums[j] * kept; });
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const float factor = __shfl_sync(kAllLanes, own_factor, i, kTogether);
      const auto terms = decode(sums[i]);
      total.sums = generate<kQuad>([&](int j) { return fmaf(terms[j], factor, total.sums[j]); });
    }
  }
  return total;
}

}  // namespace tilewright::cuda
