// The online softmax, on scores that lie in a warp's registers. Logits are kept in base 2.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/mma.cuh"
#include "ops/attention/cuda/batch.cuh"

namespace tilewright::cuda {

/// Goes with a row of sums, Σ 2^(logit - reference) · value.
struct alignas(8) SoftmaxState {
  float reference;  ///< -inf while the row has seen no key.
  float weight;     ///< Σ 2^(logit - reference)

  static TILEWRIGHT_DEVICE SoftmaxState empty() { return {-kInfinity, 0.0F}; }

  /// What to add to a logit to get the logarithm of its weight.
  [[nodiscard]] TILEWRIGHT_DEVICE float offset() const {
    return reference == -kInfinity ? 0.0F : -reference;
  }

  /// Returns what the sums must be multiplied by.
  TILEWRIGHT_DEVICE float move_to(float new_reference) {
    const float old_reference = reference;
    reference = new_reference;
    const float factor = quick_exp2(old_reference + offset());
    weight *= factor;
    return factor;
  }

  /// What brings the weight and sums of other keys to this reference.
  [[nodiscard]] TILEWRIGHT_DEVICE float factor_for(const SoftmaxState& other) const {
    return quick_exp2(other.reference + offset());
  }
};

/// Which score a thread's register i holds, if the product has queries as its rows.
struct QueriesDown {
  static constexpr int kLanes = 4;  ///< That share a query, `kLaneStep` apart.
  static constexpr int kLaneStep = 1;
  static constexpr TILEWRIGHT_DEVICE int row_of(int i) { return i / 2 % 2; }
  static constexpr TILEWRIGHT_DEVICE int key_of(int i) { return i / 4 * 8 + i % 2; }
  static TILEWRIGHT_DEVICE int lane_key() { return 2 * fragment_pair(); }
  static TILEWRIGHT_DEVICE int lane_row(int row) { return fragment_row() + 8 * row; }
};

/// The same, if it has keys as its rows.
struct KeysDown {
  static constexpr int kLanes = 8;
  static constexpr int kLaneStep = 4;
  static constexpr TILEWRIGHT_DEVICE int row_of(int i) { return i % 2; }
  static constexpr TILEWRIGHT_DEVICE int key_of(int i) { return i / 2 * 8; }
  static TILEWRIGHT_DEVICE int lane_key() { return fragment_row(); }
  static TILEWRIGHT_DEVICE int lane_row(int row) { return 2 * fragment_pair() + row; }
};

/// A thread's part in the softmax of two rows.
///
/// A row's reference moves only when a weight would grow too large, which after the first keys is
/// rare. So most tiles need no shuffle, and earlier sums no rescaling.
template <class Layout>
class OnlineSoftmax {
 public:
  /// The warp's rows start at `first_row`. They count no key outside `keys`.
  TILEWRIGHT_DEVICE OnlineSoftmax(const AttentionBatch& batch, const DeviceRequest& request,
                                  int kv_head, int first_row, Span keys)
      : params_(batch.params),
        scale_(params_.logit_scale()),
        rows_{Row(batch, request, kv_head, first_row + Layout::lane_row(0), keys),
              Row(batch, request, kv_head, first_row + Layout::lane_row(1), keys)} {
    const Span both = rows_[0].seen.within(rows_[1].seen);
    plain_keys_ = {__reduce_max_sync(kAllLanes, both.begin),
                   __reduce_min_sync(kAllLanes, rewrites() ? 0 : both.end)};
    gain_ = rewrites() ? kLog2E : scale_ * kLog2E;
  }

  /// Readies the scores of the keys from `first_key` on for `weigh`. Those that a row does not see
  /// may be anything. If this returns true, which the whole warp agrees on, `rescale` earlier sums.
  ///
  /// `refocuses` also lowers the reference to suit these scores, for weights whose format has too
  /// little range to span a whole row.
  template <int kCount>
  TILEWRIGHT_DEVICE bool prepare(float (&scores)[kCount], int first_key, bool refocuses = false) {
    return prepare(scores, first_key, refocuses, [] {});
  }

  /// The same. `hide_more()` may set further scores to -inf.
  template <int kCount, class Hide>
  TILEWRIGHT_DEVICE bool prepare(float (&scores)[kCount], int first_key, bool refocuses,
                                 const Hide& hide_more) {
    constexpr int kKeys = kCount / 2 * Layout::kLanes;
    if (first_key < plain_keys_.begin || first_key + kKeys > plain_keys_.end) [[unlikely]] {
      if (rewrites()) rewrite(scores, first_key + Layout::lane_key());
      hide_unseen(scores, first_key + Layout::lane_key());
    }
    hide_more();
    const float highest[] = {highest_of(scores, 0) * gain_, highest_of(scores, 1) * gain_};
    const bool outgrown = highest[0] - rows_[0].state.reference > kLargestWeight ||
                          highest[1] - rows_[1].state.reference > kLargestWeight;
    if (!any_lane(outgrown || refocuses)) [[likely]] {
      return false;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows_[row].follow(max_over(highest[row], Layout::kLanes, Layout::kLaneStep), refocuses);
    }
    return true;
  }

  /// Turns `kCount` prepared scores, from a multiple of 4 on, into weights.
  template <int kCount>
  TILEWRIGHT_DEVICE void weigh(float* scores) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Row& row = rows_[Layout::row_of(i)];
      scores[i] = quick_exp2(fmaf(scores[i], gain_, row.offset));
      row.state.weight += scores[i];
    }
  }

  template <int kCount>
  TILEWRIGHT_DEVICE void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= factor(Layout::row_of(i));
  }

  /// What `rescale` multiplies a row by.
  [[nodiscard]] TILEWRIGHT_DEVICE float factor(int row) const { return rows_[row].factor; }

  [[nodiscard]] TILEWRIGHT_DEVICE const QueryRow& query(int row) const { return rows_[row].query; }

  /// A row's state over all its lanes.
  [[nodiscard]] TILEWRIGHT_DEVICE SoftmaxState total(int row) const {
    const SoftmaxState& own = rows_[row].state;
    return {own.reference, sum_over(own.weight, Layout::kLanes, Layout::kLaneStep)};
  }

 private:
  /// As logarithms: the weight that a move gives the best key, which keeps more of the small ones
  /// in e4m3 and f16; the most that e4m3 holds; and how far a reference may fall below its peak.
  static constexpr float kBestWeight = 6.0F;
  static constexpr float kLargestWeight = 8.8F;
  static constexpr float kLargestFall = 32.0F;

  struct Row {
    QueryRow query;
    int position;
    Span seen;
    SoftmaxState state = SoftmaxState::empty();
    float offset = 0.0F;
    float peak = -kInfinity;
    float factor = 1.0F;

    TILEWRIGHT_DEVICE Row(const AttentionBatch& batch, const DeviceRequest& request, int kv_head,
                          int row, Span keys)
        : query(batch, request, kv_head, row), position(request.position_of(query.token)) {
      const auto token = static_cast<int>(query.token);
      seen = request.keys_seen_by({token, token + 1}).within(keys);
    }

    TILEWRIGHT_DEVICE void follow(float highest, bool refocuses) {
      const float wanted = highest - kBestWeight;
      peak = fmaxf(peak, wanted);
      factor = state.move_to(fmaxf(wanted, refocuses ? peak - kLargestFall : state.reference));
      offset = state.offset();
    }
  };

  // Whether a logit is more than a positive multiple of its score.
  [[nodiscard]] TILEWRIGHT_DEVICE bool rewrites() const {
    return params_.soft_cap > 0 || params_.alibi_slopes || !(scale_ > 0);
  }

  template <int kCount>
  TILEWRIGHT_DEVICE void rewrite(float (&scores)[kCount], int lane_key) const {
    const float cap = params_.soft_cap;
    if (cap > 0) {
      const float inner = __fdividef(scale_, cap);
#pragma unroll
      for (float& score : scores) score = tanhf(score * inner);
    }
    const float outer = cap > 0 ? cap : scale_;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float slope = params_.alibi_slopes.value_or(rows_[row].query.head, 0.0F);
      const auto distance = static_cast<float>(lane_key - rows_[row].position);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (Layout::row_of(i) != row) continue;
        scores[i] = fmaf(slope, distance + Layout::key_of(i), scores[i] * outer);
      }
    }
  }

  template <int kCount>
  TILEWRIGHT_DEVICE void hide_unseen(float (&scores)[kCount], int lane_key) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Span& seen = rows_[Layout::row_of(i)].seen;
      const Span own = {seen.begin - lane_key, seen.end - lane_key};
      if (!own.contains(Layout::key_of(i))) scores[i] = -kInfinity;
    }
  }

  // In several chains, so that no comparison waits for the one before it.
  template <int kCount>
  TILEWRIGHT_DEVICE static float highest_of(const float (&scores)[kCount], int row) {
    float chains[4];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (Layout::row_of(i) != row) continue;
      chains[count % 4] = count < 4 ? scores[i] : fmaxf(chains[count % 4], scores[i]);
      ++count;
    }
    const float half = fmaxf(chains[0], chains[1]);
    return kCount < 8 ? half : fmaxf(half, fmaxf(chains[2], chains[3]));
  }

  const PagedAttentionParams& params_;
  float scale_;
  Row rows_[2];
  Span plain_keys_;  // Those that all the warp's rows see, if scores need no rewriting.
  float gain_;
};

}  // namespace tilewright::cuda
