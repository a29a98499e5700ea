// Two passes over a row: the first finds its mean square and leaves it in L1, the second scales it
// while the next row is fetched. Short rows take each pass in groups, so that their reductions,
// roots and divisions overlap.
#include <cmath>
#include <functional>

#include "cpu/dispatch.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/norm/cpu/normalize.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 16384;
constexpr int64_t kGroupValues = 2048;
constexpr int64_t kMaxGroupRows = 16;

// Sums the squares of `values_at(index, lanes)`, in four chains to cover the FMA's latency.
template <class ValuesAt>
TILEWRIGHT_INLINE float sum_of_squares(int64_t count, const ValuesAt& values_at) {
  Pair chain{};
  Pair other_chain{};
  // If the tail were left as a call, the chains would stay in memory throughout the loop.
  vectorize<kPairLanes>(count, [&](int64_t i, auto lanes) __attribute__((always_inline)) {
    const auto add_square = [](F32 value, F32 sum) { return fma(value, value, sum); };
    const Pair advanced = each(add_square, values_at(i, lanes), chain);
    chain = other_chain;
    other_chain = advanced;
  });
  return sum_of((chain.first + chain.second) + (other_chain.first + other_chain.second));
}

/// A row between the passes.
template <class T>
struct MeasuredRow {
  const T* values;
  float rstd;
};

template <class T>
MeasuredRow<T> measure_row(const RmsNormParams& params, int64_t row) {
  constexpr Order kOrder = kFastOrder<T>;
  const auto rstd_of = [&](const auto& values_at) {
    const float squares = sum_of_squares(params.width, values_at);
    return 1.0F / std::sqrt(squares / static_cast<float>(params.width) + params.eps);
  };
  const T* const x = params.x.row<T>(row);
  if (!params.residual) {
    return {x, rstd_of([&](int64_t i, auto lanes) { return load_pair<kOrder>(x + i, lanes); })};
  }
  const T* const residual = params.residual.row<T>(row);
  T* const sum = (params.residual_out ? params.residual_out : params.out).row<T>(row);
  const F32 residual_scale = splat(params.residual_scale);
  const auto add = [&](F32 value, F32 other) { return fma(other, residual_scale, value); };
  return {sum, rstd_of([&](int64_t i, auto lanes) __attribute__((always_inline)) {
            const Pair exact =
                each(add, load_pair<kOrder>(x + i, lanes), load_pair<kOrder>(residual + i, lanes));
            store_pair<kOrder>(sum + i, exact, lanes);
            return load_pair<kOrder>(sum + i, lanes);
          })};
}

// `finish(normed, index, lanes)` applies the weight and bias.
template <class T, class Out, class Finish>
[[gnu::flatten]] void normalize_rows(const RmsNormParams& params, Range rows, Finish finish) {
  constexpr Order kOrder = kFastOrder<T>;
  const int64_t width = params.width;
  const int64_t group = std::clamp<int64_t>(kGroupValues / width, 1, kMaxGroupRows);
  MeasuredRow<T> measured[kMaxGroupRows];
  for (int64_t first = rows.begin; first < rows.end; first += group) {
    const int64_t end = std::min(first + group, rows.end);
    for (int64_t row = first; row < end; ++row) measured[row - first] = measure_row<T>(params, row);
    for (int64_t row = first; row < end; ++row) {
      const T* const values = measured[row - first].values;
      const float rstd = measured[row - first].rstd;
      if (params.rstd) *params.rstd.row<float>(row) = rstd;
      Out* const out = params.out.row<Out>(row);
      const T* const next = params.x.row<T>(std::min(row + group, rows.end - 1));
      vectorize<kPairLanes>(width, [&](int64_t i, auto lanes) {
        __builtin_prefetch(next + i);
        const Pair normed =
            each([&](F32 value) { return value * rstd; }, load_pair<kOrder>(values + i, lanes));
        store_pair<kOrder>(out + i, finish(normed, i, lanes), lanes);
      });
    }
  }
}

template <class T, class Out>
void normalize_rows(const RmsNormParams& params, Range rows) {
  constexpr Order kOrder = kFastOrder<T>;
  const auto* const weight = static_cast<const T*>(params.weight);
  const auto* const bias = static_cast<const T*>(params.bias);
  const float offset = params.weight_offset;
  if (weight != nullptr && bias == nullptr && offset == 0) {
    return normalize_rows<T, Out>(params, rows, [=](Pair normed, int64_t i, auto lanes) {
      return each(std::multiplies{}, normed, load_pair<kOrder>(weight + i, lanes));
    });
  }
  normalize_rows<T, Out>(params, rows, [=](Pair normed, int64_t i, auto lanes) {
    const Pair ones = {splat(1.0F), splat(1.0F)};
    return each([&](F32 value, F32 w, F32 b) { return fma(value, w + offset, b); }, normed,
                weight != nullptr ? load_pair<kOrder>(weight + i, lanes) : ones,
                bias != nullptr ? load_pair<kOrder>(bias + i, lanes) : Pair{});
  });
}

}  // namespace

void normalize(const RmsNormParams& params, Range rows) {
  params.visit_types([&]<class T, class Out>() { normalize_rows<T, Out>(params, rows); });
}

template <>
void run(const RmsNormParams& params) {
  const int workers = workers_for(params.x.count() * params.width, kValuesPerWorker);
  parallel_ranges(params.x.count(), workers,
                  [&](Range rows, int /*worker*/) { normalize(params, rows); });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
