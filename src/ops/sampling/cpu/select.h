// Weighted quickselect on vectors. Top-k is a selection by count and top-p one by probability, so
// neither sorts: each round partitions what is left around a pivot and keeps one side.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/simd/simd.h"
#include "ops/sampling/random.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// A growing list of values, in a buffer with a vector of room past its end.
struct ValueList {
  float* values;
  int64_t count = 0;

  TILEWRIGHT_INLINE void append(F32 candidates, unsigned chosen) {
    store(values + count, compress(candidates, chosen));
    count += std::popcount(chosen);
  }
};

/// Calls `term(index, lanes)` as `vectorize` does, and adds up what it returns. Short runs are
/// summed in f32 and their totals in f64, so the error does not grow with `count`.
template <class Term>
TILEWRIGHT_INLINE double sum_terms(int64_t count, const Term& term) {
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    F32 sum{};
    vectorize<kLanes>(std::min(kRun, count - start),
                      [&](int64_t i, auto lanes) { sum += term(start + i, lanes); });
    total += sum_of(sum);
  }
  return total;
}

/// The point in ascending order at which a budget of weight runs out.
struct Selection {
  float value;
  int64_t ties;                ///< Entries equal to `value`.
  int64_t ties_within_budget;  ///< Fewer than all.
};

inline float median_of_three(const ValueList& list, std::uint64_t round) {
  const auto pick = [&](int i) { return list.values[mix_bits(3 * round + i) % list.count]; };
  const float a = pick(1);
  const float b = pick(2);
  return std::clamp(pick(3), std::min(a, b), std::max(a, b));
}

/// Spends `budget` on the entries of `list`, smallest first, each costing `weight_of` it. The
/// largest entry is never paid for. `list` is not empty and holds no NaN; it and `spare`, a buffer
/// of the same size, are overwritten. `first_pivot` is a guess at the answer, or NaN.
template <class WeightOf>
[[gnu::flatten]] Selection select(ValueList list, float* spare, double budget, float first_pivot,
                                  const WeightOf& weight_of) {
  constexpr float kNeither = std::numeric_limits<float>::quiet_NaN();
  for (std::uint64_t round = 0;; ++round) {
    const bool guessed = round == 0 && first_pivot == first_pivot;
    const F32 pivot = splat(guessed ? first_pivot : median_of_three(list, round));
    ValueList lower{spare};
    ValueList higher{list.values};
    const double lower_weight = sum_terms(list.count, [&](int64_t i, auto lanes) {
      const F32 values = fill_rest(load(list.values + i, lanes), lanes, kNeither);
      lower.append(values, lanes_above(pivot, values));
      higher.append(values, lanes_above(values, pivot));
      return values < pivot ? weight_of(values) : F32{};
    });
    const int64_t ties = list.count - lower.count - higher.count;
    const double tie_weight = weight_of(pivot)[0];
    const double left = budget - lower_weight;
    if (lower.count > 0 && (left < 0 || lower.count == list.count)) {
      spare = list.values;
      list = lower;
    } else if (higher.count > 0 && left >= static_cast<double>(ties) * tie_weight) {
      budget = left - static_cast<double>(ties) * tie_weight;
      list = higher;
    } else {
      const auto most = static_cast<double>(ties - 1);
      return {pivot[0], ties,
              static_cast<int64_t>(left >= most * tie_weight ? most : left / tie_weight)};
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
