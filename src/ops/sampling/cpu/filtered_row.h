// One request's logits and the tokens that survive its filter.
//
// One pass notes the largest logit in each lane of each block. Those peaks bound the k-th largest
// logit from below, and let every later pass skip the blocks that hold no survivor. What survives
// is then described by a threshold alone, so nothing ever carries token indices around.
#pragma once

#include <cmath>

#include "core/workspace.h"
#include "cpu/convert.h"
#include "cpu/simd/math.h"
#include "ops/sampling/cpu/select.h"
#include "ops/sampling/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int64_t kBlockLength = 16 * kLanes;

struct FilterScratch {
  FilterScratch(Workspace& workspace, int workers, int64_t vocabulary)
      : peaks(workspace.take_each<F32>(workers, ceil_div(vocabulary, kBlockLength))),
        masses(workspace.take_each<double>(workers, ceil_div(vocabulary, kBlockLength))),
        values(workspace.take_each<float>(workers, vocabulary + kPairLanes)),
        spare(workspace.take_each<float>(workers, vocabulary + kPairLanes)) {}

  PerWorker<F32> peaks;
  PerWorker<double> masses;
  PerWorker<float> values;
  PerWorker<float> spare;
};

template <class T>
class FilteredRow {
 public:
  FilteredRow(const FilteredLogits& logits, int64_t request, const FilterScratch& scratch,
              int worker)
      : logits_(logits.rows.row<T>(request)),
        vocabulary_(logits.vocabulary),
        blocks_(ceil_div(vocabulary_, kBlockLength)),
        peaks_(scratch.peaks[worker]),
        masses_(scratch.masses[worker]),
        values_(scratch.values[worker]),
        spare_(scratch.spare[worker]),
        best_(find_peaks()),
        ties_{0, vocabulary_} {
    const Filter filter = logits.filter_of(request);
    if (filter.temperature == 0 || best_ == -kInfinity) {
      threshold_ = best_;
      const int64_t first = index_of_tie(0);
      ties_ = {first, first + 1};
      return;
    }
    log2_per_logit_ = filter.log2_per_logit();
    if (filter.min_p > 0) threshold_ = logit_with_weight(filter.min_p);
    Selection cut{};
    if (filter.top_k > 0 && filter.top_k < vocabulary_) cut = keep_top_k(filter.top_k);
    if (!filter.rank_ties) cut.ties_within_budget = 0;
    if (filter.top_p < 1) cut = keep_top_p(filter.top_p, cut.ties_within_budget);
    if (cut.ties_within_budget == 0) return;
    if (filter.rank_ties) {
      ties_.end = index_of_tie(cut.ties - cut.ties_within_budget);
    } else {
      ties_.begin = index_of_tie(cut.ties_within_budget);
    }
  }

  /// Writes the logits, with -inf for those dropped. `out` may be the logits.
  [[gnu::flatten]] void write(T* out) const {
    for (int64_t block = 0; block < blocks_; ++block) {
      if (may_hold_survivor(block)) {
        for_each_vector(block, [&](int64_t i, auto lanes) {
          const F32 raw = load(logits_ + i, lanes);
          store(out + i, (survives(read(i, lanes), i) & (raw == raw)) ? raw : -kInfinity, lanes);
        });
      } else {
        for_each_vector(block,
                        [&](int64_t i, auto lanes) { store(out + i, splat(-kInfinity), lanes); });
      }
    }
  }

  /// The survivor at which their cumulative probability, in token order, passes `uniform`.
  [[nodiscard, gnu::flatten]] int64_t draw(double uniform) const {
    if (ties_.size() == 1 && threshold_ == best_) return ties_.begin;
    double total = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      F32 mass{};
      if (may_hold_survivor(block)) {
        for_each_vector(block, [&](int64_t i, auto lanes) { mass += surviving_weight(i, lanes); });
        total += sum_of(mass);
      }
      masses_[block] = total;
    }
    const double target = std::min(uniform * total, std::nextafter(total, 0.0));
    const int64_t block = std::upper_bound(masses_, masses_ + blocks_ - 1, target) - masses_;

    // Rounding can leave a little over. It then goes to the block's last survivor.
    double left = target - (block > 0 ? masses_[block - 1] : 0.0);
    int64_t token = block * kBlockLength;
    for_each_vector(block, [&](int64_t i, auto lanes) {
      const F32 weights = surviving_weight(i, lanes);
      for (unsigned live = lanes_above(weights, F32{}); live != 0 && left >= 0; live &= live - 1) {
        token = i + std::countr_zero(live);
        left -= weights[std::countr_zero(live)];
      }
    });
    return token;
  }

 private:
  // NaN and lanes past the end read as -inf, and +inf as the largest finite value.
  TILEWRIGHT_INLINE F32 read(int64_t index, auto lanes) const {
    const F32 numbers = max(load(logits_ + index, lanes), splat(-kInfinity));
    return fill_rest(min(numbers, splat(std::numeric_limits<float>::max())), lanes, -kInfinity);
  }

  template <class Body>
  TILEWRIGHT_INLINE void for_each_vector(int64_t block, const Body& body) const {
    const int64_t start = block * kBlockLength;
    vectorize<kLanes>(std::min(kBlockLength, vocabulary_ - start),
                      [&](int64_t i, auto lanes) { body(start + i, lanes); });
  }

  [[nodiscard]] TILEWRIGHT_INLINE F32 weight_of(F32 logits) const {
    return exp2<float>((logits - best_) * log2_per_logit_);
  }
  [[nodiscard]] float logit_with_weight(double weight) const {
    return best_ + static_cast<float>(std::log2(weight)) / log2_per_logit_;
  }

  [[nodiscard]] TILEWRIGHT_INLINE unsigned reaching_threshold(F32 logits) const {
    return lanes_above(logits, splat(threshold_)) |
           (threshold_ > -kInfinity ? lanes_equal(logits, splat(threshold_)) : 0);
  }
  [[nodiscard]] TILEWRIGHT_INLINE bool may_hold_survivor(int64_t block) const {
    return reaching_threshold(peaks_[block]) != 0;
  }
  [[nodiscard]] TILEWRIGHT_INLINE I32 survives(F32 logits, int64_t index) const {
    const I32 token = lane_numbers() + static_cast<int>(index);
    const I32 kept_tie =
        (token >= static_cast<int>(ties_.begin)) & (token < static_cast<int>(ties_.end));
    return (logits > threshold_) | ((logits == threshold_) & kept_tie);
  }
  TILEWRIGHT_INLINE F32 surviving_weight(int64_t index, auto lanes) const {
    const F32 logits = read(index, lanes);
    return survives(logits, index) ? weight_of(logits) : F32{};
  }

  [[gnu::flatten]] float find_peaks() {
    F32 best = splat(-kInfinity);
    for (int64_t block = 0; block < blocks_; ++block) {
      F32 peak = splat(-kInfinity);
      for_each_vector(block, [&](int64_t i, auto lanes) {
        peak = max(fill_rest(load(logits_ + i, lanes), lanes, -kInfinity), peak);
      });
      peaks_[block] = min(peak, splat(std::numeric_limits<float>::max()));
      best = max(peaks_[block], best);
    }
    return max_of(best);
  }

  // The finite logits at or above the threshold.
  [[nodiscard, gnu::flatten]] ValueList gather() const {
    ValueList list{values_};
    for (int64_t block = 0; block < blocks_; ++block) {
      if (!may_hold_survivor(block)) continue;
      for_each_vector(block, [&](int64_t i, auto lanes) {
        const F32 logits = read(i, lanes);
        list.append(logits, reaching_threshold(logits));
      });
    }
    return list;
  }

  Selection raise_to_kth_largest(ValueList list, int64_t k) {
    if (list.count <= k) return {};
    const Selection cut = select(list, spare_, static_cast<double>(list.count - k), std::nanf(""),
                                 [](F32 /*logits*/) { return splat(1.0F); });
    threshold_ = cut.value;
    return cut;
  }

  Selection keep_top_k(int64_t k) {
    ValueList peaks{values_};
    for (int64_t block = 0; block < blocks_; ++block) {
      peaks.append(peaks_[block], reaching_threshold(peaks_[block]));
    }
    raise_to_kth_largest(peaks, k);
    return raise_to_kth_largest(gather(), k);
  }

  // `dropped` of the logits equal to the threshold are already out.
  Selection keep_top_p(float p, int64_t dropped) {
    const ValueList list = gather();
    const double total = sum_terms(list.count, [&](int64_t i, auto lanes) {
      return fill_rest(weight_of(load(list.values + i, lanes)), lanes, 0.0F);
    });
    const double gone = static_cast<double>(dropped) * weight_of(splat(threshold_))[0];
    const double budget = (1.0 - p) * (total - gone) + gone;
    // Tokens under an even share of the budget all fit in it. In real logits that is nearly all.
    const float surely_dropped = logit_with_weight(budget / static_cast<double>(list.count));
    Selection cut =
        select(list, spare_, budget, surely_dropped, [&](F32 logits) { return weight_of(logits); });
    if (cut.value == threshold_) cut.ties_within_budget = std::max(cut.ties_within_budget, dropped);
    threshold_ = cut.value;
    return cut;
  }

  // The token that has `rank` others equal to the threshold before it.
  [[nodiscard, gnu::flatten]] int64_t index_of_tie(int64_t rank) const {
    int64_t token = 0;
    for (int64_t block = 0; block < blocks_ && rank >= 0; ++block) {
      if (!may_hold_survivor(block)) continue;
      for_each_vector(block, [&](int64_t i, auto lanes) {
        unsigned ties = lanes_equal(read(i, lanes), splat(threshold_));
        for (; ties != 0 && rank >= 0; ties &= ties - 1, --rank) token = i + std::countr_zero(ties);
      });
    }
    return token;
  }

  const T* logits_;
  int64_t vocabulary_;
  int64_t blocks_;
  F32* peaks_;
  double* masses_;  // Cumulative, by block.
  float* values_;
  float* spare_;
  float best_;
  float log2_per_logit_ = kLog2E;
  float threshold_ = -kInfinity;  // Logits above it survive.
  Range ties_;                    // So do these tokens, if they equal it.
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
