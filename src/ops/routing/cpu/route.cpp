// A token's keys stay in L1, padded to whole vectors, and each choice is one pass over them.
#include <bit>
#include <numeric>

#include "core/workspace.h"
#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "cpu/simd/math.h"
#include "cpu/threads.h"
#include "ops/routing/params.h"
#include "ops/routing/steps.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kLogitsPerWorker = 1024;
/// A choice waits for the one before it, so several tokens take turns.
constexpr int64_t kTokensTogether = 4;

/// Excludes the first of the greatest of `count` keys, and returns its index. Those that fill the
/// last vector are excluded already.
TILEWRIGHT_INLINE int take_best(float* keys, int count) {
  F32 best = load(keys);
  I32 where = lane_numbers();
  for (int i = kLanes; i < count; i += kLanes) {
    const F32 next = load(keys + i);
    where = next > best ? lane_numbers() + i : where;
    best = max(next, best);
  }
  const int index = -max_of(best == max_of(best) ? -where : I32{} - count);
  // A whole vector, because the next pass could not take a narrower store from the store buffer.
  float* const vector = keys + (index & -kLanes);
  store(vector, lane_numbers() == (index & (kLanes - 1)) ? splat(kExcluded) : load(vector));
  return index;
}

float key_of_group(const float* keys, int size, int top) {
  BestTwo<F32> best;
  vectorize<kLanes>(size, [&](int64_t i, auto lanes) {
    best.include(fill_rest(load(keys + i, lanes), lanes, kExcluded));
  });
  const float first = max_of(best.first);
  if (top == 1) return first;
  const int lane = std::countr_zero(lanes_equal(best.first, splat(first)));
  return finite(first + max_of(lane_numbers() == lane ? best.second : best.first));
}

/// One token's arrays, each of whole vectors.
class Router {
 public:
  static int64_t floats_for(const RouteTokensParams& params) {
    return 3 * round_up(params.experts, kLanes);
  }

  Router(const RouteTokensParams& params, int64_t token, float* scratch)
      : params_(params),
        token_(token),
        keys_(scratch),
        scores_(keys_ + round_up(params.experts, kLanes)),
        spare_(scores_ + round_up(params.experts, kLanes)) {}

  void begin(const float* bias) const {
    score(bias);
    if (params_.kept_groups < params_.groups) exclude_groups();
  }

  TILEWRIGHT_INLINE void choose(int slot) const {
    const int expert = take_best(keys_, params_.experts);
    params_.ids.set(token_ * params_.routes + slot, expert);
    spare_[slot] = scores_[expert];
  }

  void finish() const {
    const float sum = std::accumulate(spare_, spare_ + params_.routes, 0.0F);
    visit_float(params_.weights.dtype(), [&]<class T>() {
      for (int slot = 0; slot < params_.routes; ++slot) {
        *params_.weights.row<T>(token_ * params_.routes + slot) =
            T(params_.weight_of(spare_[slot], sum));
      }
    });
  }

 private:
  /// Fills `scores_` and `keys_`.
  void score(const float* bias) const {
    const int experts = params_.experts;
    F32 greatest = splat(kExcluded);
    visit_float(params_.logits.dtype(), [&]<class T>() {
      const T* const logits = params_.logits.row<T>(token_);
      vectorize<kLanes>(experts, [&](int64_t i, auto lanes) {
        const F32 keys = fill_rest(finite(load(logits + i, lanes)), lanes, kExcluded);
        store(keys_ + i, keys);
        greatest = max(keys, greatest);
      });
    });
    if (params_.scoring == Scoring::kSoftmax) {
      const float peak = max_of(greatest);
      F32 sums{};
      for (int i = 0; i < experts; i += kLanes) {
        const F32 terms = exp2<float>((load(keys_ + i) - peak) * kLog2E);
        store(scores_ + i, terms);
        sums += terms;
      }
      const float factor = 1.0F / sum_of(sums);
      for (int i = 0; i < experts; i += kLanes) store(scores_ + i, load(scores_ + i) * factor);
    } else {
      for (int i = 0; i < experts; i += kLanes) {
        store(scores_ + i, times_sigmoid<float>(splat(1), load(keys_ + i) * -kLog2E));
      }
    }
    if (params_.scores) std::copy_n(scores_, experts, params_.scores.row<float>(token_));
    if (params_.ranks_logits()) return;
    vectorize<kLanes>(experts, [&](int64_t i, auto lanes) {
      const F32 keys = finite(load(scores_ + i) + load(bias + i, lanes));
      store(keys_ + i, fill_rest(keys, lanes, kExcluded));
    });
  }

  void exclude_groups() const {
    const int groups = params_.groups;
    const int64_t size = params_.experts / groups;
    fill(spare_, round_up(groups, kLanes), kExcluded);
    for (int group = 0; group < groups; ++group) {
      spare_[group] = key_of_group(keys_ + group * size, static_cast<int>(size), params_.group_top);
    }
    for (int kept = 0; kept < params_.kept_groups; ++kept) take_best(spare_, groups);
    for (int group = 0; group < groups; ++group) {
      if (spare_[group] != kExcluded) fill(keys_ + group * size, size, kExcluded);
    }
  }

  const RouteTokensParams& params_;
  int64_t token_;
  float* keys_;
  float* scores_;
  float* spare_;  // The keys of the groups, and then the scores of the chosen experts.
};

}  // namespace

template <>
void run(const RouteTokensParams& params) {
  const int workers = workers_for(params.logits.count() * params.experts, kLogitsPerWorker);
  Workspace workspace;
  auto* const bias = workspace.take<float>(params.experts);
  const int64_t floats = Router::floats_for(params);
  const auto scratch = workspace.take_each<float>(workers, kTokensTogether * floats);
  if (params.bias) {
    widen(bias, params.bias.row(0), params.bias.dtype(), params.experts);
  } else {
    fill(bias, params.experts, 0);
  }
  parallel_for(ceil_div(params.logits.count(), kTokensTogether), workers, Schedule::kAffine,
               [&](int64_t task, int worker) {
                 const int64_t first = task * kTokensTogether;
                 const int64_t count = std::min(kTokensTogether, params.logits.count() - first);
                 const auto router = [&](int64_t i) {
                   return Router(params, first + i, scratch[worker] + i * floats);
                 };
                 for (int64_t i = 0; i < count; ++i) router(i).begin(bias);
                 for (int slot = 0; slot < params.routes; ++slot) {
                   for (int64_t i = 0; i < count; ++i) router(i).choose(slot);
                 }
                 for (int64_t i = 0; i < count; ++i) router(i).finish();
               });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
