// What one warp of the decode kernel does: 8 rows against a run of keys.
#pragma once

#include "ops/attention/cuda/decode/pattern_rows.cuh"
#include "ops/attention/cuda/partial_row.cuh"

namespace tilewright::cuda {

inline constexpr int kWarpRows = 8;

/// A warp's shared memory. An engine works in it, and leaves its rows at the start.
struct WarpMemory {
  static constexpr int kBarriers = 8;
  void* data;
  Barrier* barriers;
};

/// The calls that a build of the kernel serves. Even a branch that is never taken costs time.
enum class Scope : std::uint8_t {
  kRows,     ///< Row-major pages, with no block pattern and no head mapping.
  kClassic,  ///< Classic pages, with no block pattern.
  kAll,
};

struct WarpJob {
  CacheHead head;
  const PatternRows<kWarpRows>& pattern;
  int group;  ///< Of query heads.
  int first_row;
  int first_value;  ///< The first channel of the values to sum.

  [[nodiscard]] TILEWRIGHT_DEVICE OnlineSoftmax<KeysDown> softmax() const {
    return {head.batch, head.request, group, first_row, head.needed};
  }

  /// `softmax.prepare`, under the block pattern.
  template <Scope kScope, int kCount>
  TILEWRIGHT_DEVICE bool prepare(OnlineSoftmax<KeysDown>& softmax, float (&scores)[kCount],
                                 int key) const {
    return softmax.prepare(scores, key, false, [&] {
      if constexpr (kScope == Scope::kAll) pattern.hide(head.batch, scores, key);
    });
  }

  template <Scope kScope>
  [[nodiscard]] TILEWRIGHT_DEVICE int next_shown(int key) const {
    return kScope == Scope::kAll ? pattern.next_shown(head.batch, key) : key;
  }

  [[nodiscard]] TILEWRIGHT_DEVICE const std::byte* query(int row) const {
    const QueryRow own(head.batch, head.request, group, first_row + row);
    return head.batch.params.query.at(own.token, own.head);
  }
};

/// Stores a warp's results. Lanes of a fragment row g hold channels in runs of `kRun`: runs g,
/// g + 8 and so on, with a channel's sums for the lane's two rows side by side.
template <int kRun, int kWidth>
TILEWRIGHT_DEVICE void save_rows(PartialRow<kWidth>* rows, const OnlineSoftmax<KeysDown>& softmax,
                                 const float (&sums)[kWidth / 4]) {
  constexpr int kTogether = kRun < kQuad ? kRun : kQuad;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    PartialRow<kWidth>& target = rows[KeysDown::lane_row(row)];
    const SoftmaxState total = softmax.total(row);
    if (fragment_row() == 0) target.state = total;
#pragma unroll
    for (int own = 0; own < kWidth / 8; own += kTogether) {
      const int channel = (own / kRun * 8 + fragment_row()) * kRun + own % kRun;
      const auto run = generate<kTogether>([&](int i) { return sums[2 * (own + i) + row]; });
      store_chunk(reinterpret_cast<float*>(target.sums) + channel, encode<float>(run));
    }
  }
}

}  // namespace tilewright::cuda
