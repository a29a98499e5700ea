// One request's logits and the tokens that survive its filter, worked out by a cluster of blocks.
// As on the CPU, a threshold and a range of ties describe the survivors.
#pragma once

#include "ops/sampling/cuda/logit_share.cuh"
#include "ops/sampling/cuda/select.cuh"
#include "ops/sampling/params.h"

namespace tilewright::cuda {

inline constexpr int kFilterThreads = kWarp * kWarp;

/// Of weights, as one warp sees them.
struct Sums {
  Mass earlier;  ///< Of the warps before it.
  Mass own;
  Mass all;
};

struct FilterShared {
  Selector selector;
  WarpGather<float2> peaks;
  WarpGather<Sums> totals;
  WarpGather<Sums> ties;
  WarpGather<int> found_ties;
  WarpGather<Sums> draws;
};

/// All threads of the cluster make one, and call its methods together.
template <class T, bool kFits>
class FilteredRow {
 public:
  TILEWRIGHT_DEVICE FilteredRow(const T* logits, int vocabulary, const Filter& filter,
                                FilterShared& shared)
      : share_(logits, vocabulary, Warps::warps(), Warps::own_warp()),
        shared_(shared),
        log2_per_logit_(filter.log2_per_logit()),
        mass_of_best_(largest_mass(vocabulary)) {
    const bool counts = filter.top_k > 0 && filter.top_k < vocabulary;
    const float bound = find_best(counts ? static_cast<int>(filter.top_k) : 1);
    if (best_ == -kInfinity) return;
    const bool greedy = filter.temperature == 0;
    Cut cut{.logit = greedy ? best_ : logit_with_weight(filter.min_p)};
    threshold_ = cut.logit;
    if (counts && !greedy) cut = select(bound, filter.top_k, [](float) { return Mass{1}; });
    if (!filter.rank_ties) cut.spare_ties = 0;
    if (filter.top_p < 1 && !greedy) cut = keep_top_p(filter.top_p, cut.spare_ties, vocabulary);
    if (!greedy && cut.spare_ties == 0) return;
    const int tie =
        index_of_tie(filter.rank_ties && !greedy ? cut.ties - cut.spare_ties - 1 : cut.spare_ties);
    if (greedy || !filter.rank_ties) first_tie_ = tie;
    if (greedy || filter.rank_ties) last_tie_ = tie;
  }

  /// Writes the logits, with -inf for those dropped. `out` may be the logits.
  TILEWRIGHT_DEVICE void write(T* out) const {
    share_.for_each_chunk([&](int token, Values<kCount> raw) {
      if (first_tie_ > 0 || last_tie_ < INT_MAX) {
        raw = generate<kCount>([&](int i) {
          return survives(token + i, Share::cleaned(raw[i])) ? raw[i] : -kInfinity;
        });
      }
      const auto kept =
          generate<kCount>([&](int i) { return raw[i] >= threshold_ ? raw[i] : -kInfinity; });
      store_chunk(out + token, encode<T>(kept), share_.count_from(token));
    });
  }

  /// One thread calls `found(token)`, with the survivor at which their cumulative probability, in
  /// token order, passes `uniform`.
  template <class Found>
  TILEWRIGHT_DEVICE void draw(double uniform, const Found& found) const {
    if (best_ == -kInfinity || (threshold_ == best_ && first_tie_ == last_tie_)) {
      if (cluster_block() == 0 && threadIdx.x == 0) found(first_tie_);
      return;
    }
    const auto target = [&](Mass total) {
      return min(static_cast<Mass>(uniform * static_cast<double>(total)), total - 1);
    };
    const auto weight = [&](int token, float logit) {
      return survives(token, logit) ? mass_of(logit) : 0;
    };
    search(shared_.draws, weight, target, found);
  }

 private:
  using Share = LogitShare<T, kFits>;
  using Warps = WarpGather<Sums>;
  static constexpr int kCount = Share::kCount;

  // A power of two with which a whole row adds up in 62 bits.
  TILEWRIGHT_DEVICE static float largest_mass(int vocabulary) {
    return __int_as_float((127 + 30 + __clz(vocabulary)) << 23);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Mass mass_of(float logit) const {
    return __float2ull_rn(quick_exp2((logit - best_) * log2_per_logit_) * mass_of_best_);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE float logit_with_weight(float weight) const {
    return fmaxf(best_ + log2f(weight) / log2_per_logit_, -FLT_MAX);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE bool survives(int token, float logit) const {
    return logit > threshold_ || (logit == threshold_ && token >= first_tie_ && token <= last_tie_);
  }

  // Returns a value that `k` logits reach: the lowest peak among `k` or more groups of lanes.
  TILEWRIGHT_DEVICE float find_best(int k) {
    const float peak = share_.peak();
    const int lanes_each = min(Warps::warps() * kWarp / k, kWarp);
    const float bound =
        lanes_each == 0 ? -kInfinity : max_over(peak, 1 << (31 - __clz(lanes_each)));
    float2 highest = {-kInfinity, -kInfinity};  // Of peaks, and of negated bounds.
    const float2 all = shared_.peaks.exchange(
        {max_over(peak), max_over(-bound)},
        [&](int, float2 other) {
          highest = {fmaxf(highest.x, other.x), fmaxf(highest.y, other.y)};
        },
        [&] { return float2{max_over(highest.x), max_over(highest.y)}; });
    best_ = all.x;
    return -all.y;
  }

  template <class WeightOf>
  TILEWRIGHT_DEVICE Cut select(float bound, Mass need, const WeightOf& weight_of) {
    const Cut cut = shared_.selector.select(
        fmaxf(bound, threshold_), best_, need, round_, [&](float floor, const auto& add) {
          share_.for_each_from(floor, [&](int, float logit) { add(logit, weight_of(logit)); });
        });
    threshold_ = cut.logit;
    return cut;
  }

  // `dropped` of the logits equal to the threshold are already out.
  TILEWRIGHT_DEVICE Cut keep_top_p(float p, unsigned dropped, int vocabulary) {
    const Mass total =
        add_up(shared_.totals, [&](int, float logit) { return mass_of(logit); }).all -
        dropped * mass_of(threshold_);
    const auto budget = min(static_cast<Mass>((1.0 - p) * static_cast<double>(total)), total - 1);
    // Tokens under an even share of the budget all fit in it. In real logits that is most of them.
    const float even_share = __fdividef(static_cast<float>(budget), mass_of_best_ * vocabulary);
    return select(nextafterf(logit_with_weight(even_share / 2), -FLT_MAX), total - budget,
                  [&](float logit) { return mass_of(logit); });
  }

  // The token that has `rank` others equal to the threshold before it.
  TILEWRIGHT_DEVICE int index_of_tie(Mass rank) {
    int tie = 0;
    search(
        shared_.ties, [&](int, float logit) { return Mass{logit == threshold_}; },
        [&](Mass) { return rank; }, [&](int token) { tie = token; });
    return shared_.found_ties.exchange(
        max_over(tie), [&](int, int other) { tie = max(tie, other); },
        [&] { return max_over(tie); });
  }

  // Adds the weights of the logits from the threshold up.
  template <class WeightOf>
  TILEWRIGHT_DEVICE Sums add_up(WarpGather<Sums>& gather, const WeightOf& weight_of) const {
    Mass own = 0;
    share_.for_each_from(threshold_,
                         [&](int token, float logit) { own += weight_of(token, logit); });
    Sums sums{};
    return gather.exchange(
        {.own = sum_over(own)},
        [&](int block, const Sums& other) {
          sums.all += other.own;
          if (block < cluster_block()) sums.earlier += other.own;
          if (block == cluster_block()) sums.own = other.own;
        },
        [&] {
          const Mass earlier = sum_over(sums.earlier) + running_sum(sums.own) - sums.own;
          return Sums{earlier, sums.own, sum_over(sums.all)};
        });
  }

  // One thread calls `found` with the token at which the weights pass `target_of(their total)`.
  template <class WeightOf, class TargetOf, class Found>
  TILEWRIGHT_DEVICE void search(WarpGather<Sums>& gather, const WeightOf& weight_of,
                                const TargetOf& target_of, const Found& found) const {
    const Sums sums = add_up(gather, weight_of);
    // Unsigned, so what remains of the target is huge wherever it has already been passed.
    Mass left = target_of(sums.all) - sums.earlier;
    if (left >= sums.own) return;
    share_.for_each_step_from(threshold_, [&](int token, const Values<kCount>& raw) {
      Mass weights[kCount];
      Mass mass = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        weights[i] = raw[i] >= threshold_ ? weight_of(token + i, Share::cleaned(raw[i])) : 0;
        mass += weights[i];
      }
      const Mass through = running_sum(mass);
      Mass own_left = left - (through - mass);
#pragma unroll
      for (int i = 0; i < kCount; own_left -= weights[i++]) {
        if (own_left < weights[i]) found(token + i);
      }
      left -= from_lane(through, kWarp - 1);
    });
  }

  Share share_;
  FilterShared& shared_;
  float log2_per_logit_;
  float mass_of_best_;
  unsigned round_ = 0;
  float best_ = -kInfinity;
  float threshold_ = -FLT_MAX;  // Logits above it survive.
  int first_tie_ = 0;           // So do these tokens, if they equal it.
  int last_tie_ = INT_MAX;
};

}  // namespace tilewright::cuda
