// A token's cosines and sines are widened once, in the lane order of its data, and then serve all
// of its heads.
#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/rotary/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kPairsPerWorker = 16384;

/// For `kPairLanes` channel pairs.
struct Angles {
  Pair cos;
  Pair sin;
};

template <Order kOrder>
void load_angles(Angles* angles, const RotaryParams& params, int64_t token) {
  const float sign = params.inverse ? -1.0F : 1.0F;
  visit_float(params.cos_sin.dtype(), [&]<class Table>() {
    const Table* cos = params.cos_sin.row<Table>(static_cast<int64_t>(params.table_row(token)));
    const Table* sin = cos + params.pairs;
    vectorize<kPairLanes>(params.pairs, [&](int64_t i, auto lanes) {
      angles[i / kPairLanes] = {
          load_pair<kOrder>(cos + i, lanes),
          each([&](F32 values) { return values * sign; }, load_pair<kOrder>(sin + i, lanes))};
    });
  });
}

TILEWRIGHT_INLINE Pair rotate(F32 x, F32 y, F32 cos, F32 sin) {
  return {fma(x, cos, -(y * sin)), fma(y, cos, x * sin)};
}

template <class T>
TILEWRIGHT_INLINE void rotate_halves(T* head, const Angles* angles, int64_t pairs) {
  constexpr Order kOrder = kFastOrder<T>;
  vectorize<kPairLanes>(pairs, [&](int64_t i, auto lanes) {
    const auto& [cos, sin] = angles[i / kPairLanes];
    const Pair x = load_pair<kOrder>(head + i, lanes);
    const Pair y = load_pair<kOrder>(head + pairs + i, lanes);
    const Pair first = rotate(x.first, y.first, cos.first, sin.first);
    const Pair second = rotate(x.second, y.second, cos.second, sin.second);
    store_pair<kOrder>(head + i, {first.first, second.first}, lanes);
    store_pair<kOrder>(head + pairs + i, {first.second, second.second}, lanes);
  });
}

template <class T>
TILEWRIGHT_INLINE void rotate_neighbours(T* head, const Angles* angles, int64_t pairs) {
  vectorize<kPairLanes>(2 * pairs, [&](int64_t i, auto lanes) {
    const auto& [cos, sin] = angles[i / (2 * kPairLanes)];
    const auto [x, y] = load_pair<Order::kEvenOdd>(head + i, lanes);
    const Pair rotated = i % (2 * kPairLanes) == 0 ? rotate(x, y, cos.first, sin.first)
                                                   : rotate(x, y, cos.second, sin.second);
    store_pair<Order::kEvenOdd>(head + i, rotated, lanes);
  });
}

template <class T, bool kInterleaved>
[[gnu::flatten]] void rotate_tokens(const RotaryParams& params, Range tokens, Angles* angles) {
  const int64_t pairs = params.pairs;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    load_angles<kInterleaved ? Order::kHalves : kFastOrder<T>>(angles, params, token);
    for (const RotaryHeads* heads : {&params.query, &params.key}) {
      const int64_t stride = heads->stride;
      T* head = heads->tokens.row<T>(token) + params.channel_offset;
      for (int64_t left = heads->count; left > 0; --left, head += stride) {
        kInterleaved ? rotate_neighbours(head, angles, pairs) : rotate_halves(head, angles, pairs);
      }
    }
  }
}

}  // namespace

template <>
void run(const RotaryParams& params) {
  const int64_t tokens = params.positions.count();
  const int workers =
      workers_for(tokens * (params.query.count + params.key.count) * params.pairs, kPairsPerWorker);
  Workspace workspace;
  const auto angles = workspace.take_each<Angles>(workers, ceil_div(params.pairs, kPairLanes));
  visit_float(params.query.tokens.dtype(), [&]<class T>() {
    const auto kernel = params.interleaved ? &rotate_tokens<T, true> : &rotate_tokens<T, false>;
    parallel_ranges(tokens, workers,
                    [&](Range share, int worker) { kernel(params, share, angles[worker]); });
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
