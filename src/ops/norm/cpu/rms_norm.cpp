// Two passes over a row: the first finds its mean square and leaves it in L1, the second scales it
// while the next row is fetched.
#include <cmath>
#include <functional>

#include "cpu/dispatch.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/norm/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 16384;

// Sums the squares of `values_at(index, lanes)`, in four chains to cover the FMA's latency.
template <class ValuesAt>
TILEWRIGHT_INLINE float sum_of_squares(int64_t count, const ValuesAt& values_at) {
  Pair chain{};
  Pair other_chain{};
  vectorize<kPairLanes>(count, [&](int64_t i, auto lanes) {
    const auto add_square = [](F32 value, F32 sum) { return fma(value, value, sum); };
    const Pair advanced = each(add_square, values_at(i, lanes), chain);
    chain = other_chain;
    other_chain = advanced;
  });
  return sum_of((chain.first + chain.second) + (other_chain.first + other_chain.second));
}

template <class T>
[[gnu::flatten]] void normalize_rows(const RmsNormParams& params, Range rows) {
  constexpr Order kOrder = kFastOrder<T>;
  const int64_t width = params.width;
  const auto* const weight = static_cast<const T*>(params.weight);
  const auto* const bias = static_cast<const T*>(params.bias);
  const F32 residual_scale = splat(params.residual_scale);
  const F32 weight_offset = splat(params.weight_offset);
  const Pair ones = {splat(1.0F), splat(1.0F)};

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    T* const out = params.out.row<T>(row);
    const T* const x = params.x.row<T>(row);
    const T* z = x;
    float squares = 0;
    if (params.residual) {
      const T* const residual = params.residual.row<T>(row);
      T* const sum = params.residual_out ? params.residual_out.row<T>(row) : out;
      const auto add = [&](F32 value, F32 other) { return fma(other, residual_scale, value); };
      squares = sum_of_squares(width, [&](int64_t i, auto lanes) {
        const Pair exact =
            each(add, load_pair<kOrder>(x + i, lanes), load_pair<kOrder>(residual + i, lanes));
        store_pair<kOrder>(sum + i, exact, lanes);
        return load_pair<kOrder>(sum + i, lanes);
      });
      z = sum;
    } else {
      squares = sum_of_squares(
          width, [&](int64_t i, auto lanes) { return load_pair<kOrder>(x + i, lanes); });
    }
    const float rstd = 1.0F / std::sqrt(squares / static_cast<float>(width) + params.eps);
    if (params.rstd) *params.rstd.row<float>(row) = rstd;

    const T* const next = params.x.row<T>(std::min(row + 1, rows.end - 1));
    const auto write = [&](const auto& finish) {
      vectorize<kPairLanes>(width, [&](int64_t i, auto lanes) {
        __builtin_prefetch(next + i);
        const Pair normed = each([&](F32 v) { return v * rstd; }, load_pair<kOrder>(z + i, lanes));
        store_pair<kOrder>(out + i, finish(normed, i, lanes), lanes);
      });
    };
    if (weight != nullptr && bias == nullptr && params.weight_offset == 0) {
      write([&](Pair normed, int64_t i, auto lanes) {
        return each(std::multiplies{}, normed, load_pair<kOrder>(weight + i, lanes));
      });
    } else {
      write([&](Pair normed, int64_t i, auto lanes) {
        return each([&](F32 value, F32 w, F32 b) { return fma(value, w + weight_offset, b); },
                    normed, weight != nullptr ? load_pair<kOrder>(weight + i, lanes) : ones,
                    bias != nullptr ? load_pair<kOrder>(bias + i, lanes) : Pair{});
      });
    }
  }
}

}  // namespace

template <>
void run(const RmsNormParams& params) {
  const int workers = workers_for(params.x.count() * params.width, kValuesPerWorker);
  visit_float(params.x.dtype(), [&]<class T>() {
    parallel_ranges(params.x.count(), workers,
                    [&](Range rows, int /*worker*/) { normalize_rows<T>(params, rows); });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
