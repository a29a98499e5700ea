// A warp takes a token, whose keys and scores stay in shared memory. Lane i owns every 32nd of them
// from i on, and keeps its best in registers, so a choice is two reductions across the warp.
#include "cuda/team.cuh"
#include "ops/routing/params.h"
#include "ops/routing/steps.h"

namespace tilewright::cuda {
namespace {

constexpr int kSharedBytes = 227 * 1024;

/// The floats of one warp: keys, scores, and the groups' keys or later the chosen experts.
TILEWRIGHT_INLINE int64_t floats_for(const RouteTokensParams& params) {
  return 2 * int64_t{params.experts} + std::max(params.groups, params.routes);
}

/// Orders as the floats do, with both zeros equal.
TILEWRIGHT_DEVICE int sortable(float key) {
  const int bits = __float_as_int(key);
  return bits < 0 ? -(bits & std::numeric_limits<int>::max()) : bits;
}

/// Excludes the best `wanted` of `count` keys. The lane that owns each calls `take(rank, index)`.
template <class Take>
TILEWRIGHT_DEVICE void take_best(float* keys, int count, int wanted, const Take& take) {
  constexpr int kTogether = 4;
  for (int rank = 0; rank < wanted; ++rank) {
    float best = kExcluded;
    int where = count;
    for (int first = lane_index(); first < count; first += kTogether * kWarp) {
#pragma unroll
      for (int step = 0; step < kTogether; ++step) {
        const int i = first + step * kWarp;
        const float key = i < count ? keys[i] : kExcluded;
        where = key > best ? i : where;
        best = fmaxf(key, best);
      }
    }
    const bool leads = sortable(best) == __reduce_max_sync(kAllLanes, sortable(best));
    if (where == __reduce_min_sync(kAllLanes, leads ? where : count)) {
      keys[where] = kExcluded;
      take(rank, where);
    }
  }
  __syncwarp();
}

/// Stores `finite` values of a row of floats.
TILEWRIGHT_DEVICE void load_row(float* target, const Rows& rows, int64_t row, int count) {
  visit_float(rows.dtype(), [&]<class T>() {
    const T* __restrict__ const source = rows.row<T>(row);
    constexpr int kTogether = 8;
    for (int first = lane_index(); first < count; first += kTogether * kWarp) {
      T values[kTogether] = {};
#pragma unroll
      for (int step = 0; step < kTogether; ++step) {
        if (first + step * kWarp < count) values[step] = source[first + step * kWarp];
      }
#pragma unroll
      for (int step = 0; step < kTogether; ++step) {
        const int i = first + step * kWarp;
        if (i < count) target[i] = finite(static_cast<float>(values[step]));
      }
    }
  });
}

TILEWRIGHT_DEVICE void score(const RouteTokensParams& params, int64_t token, float* keys,
                             float* scores) {
  const auto each_own = [&](const auto& visit) {
#pragma unroll 4
    for (int i = lane_index(); i < params.experts; i += kWarp) visit(i);
  };
  load_row(scores, params.logits, token, params.experts);
  if (params.bias) load_row(keys, params.bias, 0, params.experts);
  float peak = kExcluded;
  float factor = 1;
  if (params.scoring == Scoring::kSoftmax) {
    each_own([&](int i) { peak = fmaxf(peak, scores[i]); });
    peak = max_over(peak);
    float sum = 0;
    each_own([&](int i) { sum += __expf(scores[i] - peak); });
    factor = 1.0F / sum_over(sum);
  }
  float* const out = params.scores ? params.scores.row<float>(token) : nullptr;
  each_own([&](int i) {
    const float logit = scores[i];
    const float value = params.scoring == Scoring::kSoftmax ? __expf(logit - peak) * factor
                                                            : __fdividef(1, 1 + __expf(-logit));
    keys[i] = params.ranks_logits() ? logit : finite(value + (params.bias ? keys[i] : 0.0F));
    scores[i] = value;
    if (out != nullptr) out[i] = value;
  });
  __syncwarp();
}

/// A few lanes share each group.
TILEWRIGHT_DEVICE void exclude_groups(const RouteTokensParams& params, float* keys,
                                      float* group_keys) {
  constexpr int kTeam = 4;
  const int size = params.experts / params.groups;
  const auto each_member = [&](int group, const auto& visit) {
#pragma unroll 8
    for (int i = lane_index() % kTeam; i < size; i += kTeam) visit(keys[group * size + i]);
  };
  for (int first = 0; first < params.groups; first += kWarp / kTeam) {
    const int group = first + lane_index() / kTeam;
    BestTwo<float> best;
    if (group < params.groups) each_member(group, [&](float key) { best.include(key); });
#pragma unroll
    for (int distance = 1; distance < kTeam; distance *= 2) {
      const float second = __shfl_xor_sync(kAllLanes, best.second, distance);
      best.include(__shfl_xor_sync(kAllLanes, best.first, distance));
      best.include(second);
    }
    if (group < params.groups && lane_index() % kTeam == 0) {
      group_keys[group] = params.group_top == 1 ? best.first : finite(best.first + best.second);
    }
  }
  __syncwarp();
  take_best(group_keys, params.groups, params.kept_groups, [](int /*rank*/, int /*group*/) {});
  for (int group = lane_index() / kTeam; group < params.groups; group += kWarp / kTeam) {
    if (group_keys[group] != kExcluded) each_member(group, [](float& key) { key = kExcluded; });
  }
  __syncwarp();
}

__global__ void __launch_bounds__(kMinThreads)
    route_tokens(const __grid_constant__ RouteTokensParams params) {
  const int64_t token = int64_t{blockIdx.x} * (blockDim.x / kWarp) + warp_index();
  float* const keys = &dynamic_shared<float>() + warp_index() * floats_for(params);
  float* const scores = keys + params.experts;
  float* const spare = scores + params.experts;
  await_inputs();
  if (token >= params.logits.count()) return;
  score(params, token, keys, scores);
  if (params.kept_groups < params.groups) exclude_groups(params, keys, spare);
  int* const chosen = reinterpret_cast<int*>(spare);
  take_best(keys, params.experts, params.routes,
            [&](int slot, int expert) { chosen[slot] = expert; });
  float sum = 0;
  for (int slot = lane_index(); slot < params.routes; slot += kWarp) sum += scores[chosen[slot]];
  sum = sum_over(sum);
  for (int slot = lane_index(); slot < params.routes; slot += kWarp) {
    const int64_t route = token * params.routes + slot;
    const float weight = params.weight_of(scores[chosen[slot]], sum);
    params.ids.set(route, chosen[slot]);
    std::byte* const address = params.weights.row(route);
    visit_float(params.weights.dtype(),
                [&]<class T>() { *reinterpret_cast<T*>(address) = T(weight); });
  }
}

void launch(const RouteTokensParams& params, cudaStream_t stream) {
  const auto bytes = static_cast<int64_t>(floats_for(params) * sizeof(float));
  const int64_t warps = std::min<int64_t>(kMinThreads / kWarp, kSharedBytes / bytes);
  if (warps == 0) throw ValueError("`logits` has too many experts for a GPU, which takes 16384");
  launch_kernel(route_tokens,
                {.blocks = ceil_div(params.logits.count(), warps),
                 .threads = static_cast<unsigned>(warps * kWarp),
                 .shared_bytes = static_cast<int>(warps * bytes)},
                stream, params);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(route_tokens, RouteTokensParams, launch)

}  // namespace tilewright::cuda
