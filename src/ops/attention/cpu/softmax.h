// The online softmax: one row's running state, the step that adds a tile of scores to it, and the
// rule that merges two states. Logits are kept in base 2.
#pragma once

#include <cmath>

#include "cpu/convert.h"
#include "cpu/simd/math.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Goes with a row of sums, Σ 2^(logit - max) · value.
struct SoftmaxState {
  F32 weight{};  ///< Its lanes add up to Σ 2^(logit - max).
  float max = -kInfinity;

  /// Raises `max` to `higher`, and scales down what has been summed so far.
  void raise(float higher, float* sums, int64_t width) {
    if (max > -kInfinity) {
      const F32 factor = exp2<float>(splat(max - higher));
      weight *= factor;
      for (int64_t i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) * factor);
    }
    max = higher;
  }

  /// Adds the state and sums of other keys. `width` is whole vectors.
  void merge(float* sums, const SoftmaxState& other, const float* other_sums, int64_t width) {
    if (other.max > max) raise(other.max, sums, width);
    // A state without a maximum is empty, or NaN throughout. Either way 0 is the right factor.
    const F32 factor = other.max > -kInfinity ? exp2<float>(splat(other.max - max)) : F32{};
    weight = fma(other.weight, factor, weight);
    for (int64_t i = 0; i < width; i += kLanes) {
      store(sums + i, fma(load(other_sums + i), factor, load(sums + i)));
    }
  }
};

/// Turns q · k into a logit.
struct LogitRule {
  float scale;
  float soft_cap;
  float slope;
  float first_distance;  ///< Of the first score's key from the query.

  /// Rewrites `scores` where the rule is more than a positive factor. Returns the factor that is
  /// left to apply.
  float apply(float* scores, int64_t count) const {
    if (soft_cap == 0 && slope == 0 && scale > 0) return scale * kLog2E;
    F32 distance = __builtin_convertvector(lane_numbers(), F32) + first_distance;
    const float inner = soft_cap > 0 ? scale / soft_cap : scale;
    for (int64_t i = 0; i < count; i += kLanes, distance += static_cast<float>(kLanes)) {
      const F32 scaled = load(scores + i) * inner;
      store(scores + i,
            fma(splat(slope), distance, soft_cap > 0 ? tanh(scaled) * soft_cap : scaled));
    }
    return kLog2E;
  }
};

/// Adds `count` scores, which are whole pairs of vectors, to a row's state, and writes the weights
/// that their values get. Only scores in `visible` count; the others may be anything.
/// `hide()` may set more of them to -∞, once they are logits.
template <class Weight, class Hide>
TILEWRIGHT_INLINE void add_scores(SoftmaxState& state, float* sums, int64_t width, float* scores,
                                  int64_t count, Range visible, const LogitRule& rule,
                                  Weight* weights, const Hide& hide) {
  if (visible.empty()) visible = {};
  const float factor = rule.apply(scores, count);
  fill(scores, visible.begin, -kInfinity);
  fill(scores + visible.end, count - visible.end, -kInfinity);
  hide();

  Pair best = {splat(-kInfinity), splat(-kInfinity)};
  for (int64_t i = 0; i < count; i += kPairLanes) {
    best = {max(load(scores + i), best.first), max(load(scores + i + kLanes), best.second)};
  }
  const F32 highest = max(best.first, best.second) * factor;
  if (lanes_above(highest, splat(state.max)) != 0) state.raise(max_of(highest), sums, width);

  const F32 offset = splat(state.max > -kInfinity ? -state.max : 0.0F);
  const auto weigh = [&](F32 score) { return exp2<Weight>(fma(score, splat(factor), offset)); };
  F32 total = state.weight;
  for (int64_t i = 0; i < count; i += kPairLanes) {
    const Pair pair = each(weigh, load_pair<Order::kHalves>(scores + i));
    total += pair.first + pair.second;
    store_pair<Order::kHalves>(weights + i, pair);
  }
  state.weight = total;
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
