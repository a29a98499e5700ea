// A warp takes a token, and lane i owns every 32nd of its keys from i on. A choice is then two
// reductions across the warp: one for the best key, and one for the lowest index that has it.
#include "cuda/divisor.cuh"
#include "cuda/team.cuh"
#include "ops/routing/params.h"
#include "ops/routing/steps.h"

namespace tilewright::cuda {
namespace {

constexpr int kSharedBytes = 227 * 1024;

/// In place of a count of registers: as many keys as there are, in shared memory.
constexpr int kAny = 0;

/// One lane's keys. Those past the last are `kExcluded`.
template <int kCount>
class Keys {
 public:
  /// `shared` has room for `count` keys, rounded up to a whole number for each lane.
  TILEWRIGHT_DEVICE Keys(float* shared, int count) : shared_(shared), count_(count) {}

  /// Calls `visit(index, key)` in ascending order.
  template <class Visit>
  TILEWRIGHT_DEVICE void each(const Visit& visit) {
    if constexpr (kCount == kAny) {
      for (int i = lane_index(); i - lane_index() < count_; i += kWarp) visit(i, shared_[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(lane_index() + i * kWarp, own_[i]);
    }
  }

  /// Sets each key to `key_at(index, key)`.
  template <class KeyAt>
  TILEWRIGHT_DEVICE void set(const KeyAt& key_at) {
    each([&](int i, float& key) { key = i < count_ ? key_at(i, key) : kExcluded; });
  }

  /// Lets the other lanes read them.
  TILEWRIGHT_DEVICE void share() {
    each([&](int i, float key) {
      if (i < count_) shared_[i] = key;
    });
    __syncwarp();
  }

  /// Of the whole warp.
  [[nodiscard]] TILEWRIGHT_DEVICE float best() {
    float own = kExcluded;
    each([&](int /*index*/, float key) { own = fmaxf(own, key); });
    // With the magnitude of a negative float inverted, its bits order as it does.
    const auto flipped = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    return __int_as_float(flipped(__reduce_max_sync(kAllLanes, flipped(__float_as_int(own)))));
  }

  /// Excludes the first of the best, and returns its index.
  TILEWRIGHT_DEVICE int take_best() {
    const float wanted = best();
    int first = count_;
    each([&](int i, float key) { first = key == wanted ? min(first, i) : first; });
    first = __reduce_min_sync(kAllLanes, first);
    each([&](int i, float& key) { key = i == first ? kExcluded : key; });
    return first;
  }

 private:
  float own_[kCount == kAny ? 1 : kCount] = {};
  float* shared_;
  int count_;
};

struct Routing {
  RouteTokensParams params;
  Divisor group_size;
  int expert_floats;  ///< A warp's keys take this much shared memory, and so do its scores.
  int warp_floats;    ///< The rest is for the keys of groups, and later for the chosen experts.
};

/// Turns logits into scores, and into the keys that rank them.
template <int kCount>
TILEWRIGHT_DEVICE void score(const RouteTokensParams& params, int64_t token, Keys<kCount>& keys,
                             float* scores) {
  const int last = params.experts - 1;  // Loads without a branch are in flight together.
  // A load of a dtype that is known only now waits where it stands, so the bias sets out early.
  if (params.bias && lane_index() * kWarp < params.experts) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(params.bias.at(0, lane_index() * kWarp)));
  }
  visit_float(params.logits.dtype(), [&]<class T>() {
    const T* const logits = params.logits.row<T>(token);
    keys.each([&](int i, float& key) { key = static_cast<float>(logits[min(i, last)]); });
  });
  keys.set([](int /*index*/, float logit) { return finite(logit); });
  const bool is_softmax = params.scoring == Scoring::kSoftmax;
  float peak = 0;
  float factor = 0;
  if (is_softmax) {
    peak = keys.best();
    keys.each([&](int /*index*/, float logit) { factor += __expf(logit - peak); });
    factor = __fdividef(1, sum_over(factor));
  }
  float* const out = params.scores ? params.scores.row<float>(token) : nullptr;
  const bool ranks_logits = params.ranks_logits();
  keys.set([&](int i, float logit) {
    const float power = __expf(is_softmax ? logit - peak : -logit);
    const float value = is_softmax ? power * factor : __fdividef(1, 1 + power);
    scores[i] = value;
    if (out != nullptr) out[i] = value;
    return ranks_logits ? logit : value;
  });
  if (!params.bias) return;
  visit_float(params.bias.dtype(), [&]<class T>() {
    const T* const bias = params.bias.row<T>(0);
    keys.each([&](int i, float& key) { key += static_cast<float>(bias[min(i, last)]); });
  });
  keys.set([](int /*index*/, float key) { return finite(key); });
}

/// A few lanes share each group.
TILEWRIGHT_DEVICE void rate_groups(const Routing& work, const float* keys, float* group_keys) {
  constexpr int kTeam = 4;
  const int groups = work.params.groups;
  const int size = work.group_size.value();
  for (int first = 0; first < groups; first += kWarp / kTeam) {
    const int group = min(first + lane_index() / kTeam, groups - 1);
    BestTwo<float> best;
#pragma unroll 8
    for (int i = lane_index() % kTeam; i < size; i += kTeam) best.include(keys[group * size + i]);
#pragma unroll
    for (int distance = 1; distance < kTeam; distance *= 2) {
      const float second = __shfl_xor_sync(kAllLanes, best.second, distance);
      best.include(__shfl_xor_sync(kAllLanes, best.first, distance));
      best.include(second);
    }
    if (lane_index() % kTeam == 0 && first + lane_index() / kTeam < groups) {
      group_keys[group] =
          work.params.group_top == 1 ? best.first : finite(best.first + best.second);
    }
  }
  __syncwarp();
}

TILEWRIGHT_DEVICE void write_routes(const RouteTokensParams& params, int64_t token,
                                    const int* chosen, const float* scores) {
  float sum = 0;
#pragma unroll 1
  for (int slot = lane_index(); slot < params.routes; slot += kWarp) sum += scores[chosen[slot]];
  sum = sum_over(sum);
#pragma unroll 1
  for (int slot = lane_index(); slot < params.routes; slot += kWarp) {
    const int64_t route = token * params.routes + slot;
    const float weight = params.weight_of(scores[chosen[slot]], sum);
    params.ids.set(route, chosen[slot]);
    std::byte* const address = params.weights.row(route);
    visit_float(params.weights.dtype(),
                [&]<class T>() { *reinterpret_cast<T*>(address) = T(weight); });
  }
}

/// A `kCount` of keys in registers promises at most one group for each lane.
template <int kCount>
__global__ void __launch_bounds__(kMinThreads) route_tokens(const __grid_constant__ Routing work) {
  const RouteTokensParams& params = work.params;
  const int64_t token = int64_t{blockIdx.x} * (blockDim.x / kWarp) + warp_index();
  float* const shared_keys = &dynamic_shared<float>() + warp_index() * work.warp_floats;
  float* const scores = shared_keys + work.expert_floats;
  float* const spare = scores + work.expert_floats;
  if (gridDim.x == 1) spare[lane_index()] = __uint_as_float(touch_parameters(work));
  __syncwarp();
  await_inputs();
  if (token >= params.logits.count()) return;
  Keys<kCount> keys(shared_keys, params.experts);
  score(params, token, keys, scores);
  if (params.kept_groups < params.groups) {
    keys.share();
    rate_groups(work, shared_keys, spare);
    Keys<kCount == kAny ? kAny : 1> groups(spare, params.groups);
    groups.set([&](int group, float /*key*/) { return spare[group]; });
    for (int kept = 0; kept < params.kept_groups; ++kept) groups.take_best();
    groups.share();
    keys.set([&](int i, float key) {
      return spare[i / work.group_size] == kExcluded ? key : kExcluded;
    });
    __syncwarp();
  }
  int* const chosen = reinterpret_cast<int*>(spare);
#pragma unroll 2
  for (int slot = 0; slot < params.routes; ++slot) {
    const int expert = keys.take_best();
    if (lane_index() == 0) chosen[slot] = expert;
  }
  __syncwarp();
  write_routes(params, token, chosen, scores);
}

void launch(const RouteTokensParams& params, cudaStream_t stream) {
  const int64_t expert_floats = round_up(params.experts, kWarp);
  const int64_t floats =
      2 * expert_floats + round_up(std::max(params.groups, params.routes), kWarp);
  const auto bytes = static_cast<int64_t>(floats * sizeof(float));
  const int64_t warps = std::min<int64_t>(kMinThreads / kWarp, kSharedBytes / bytes);
  if (warps == 0) throw ValueError("`logits` has too many experts for a GPU, which takes 16384");
  const auto fits = [&](int count) {
    return params.experts <= count * kWarp && params.groups <= kWarp;
  };
  auto* kernel = route_tokens<kAny>;
  if (fits(16)) kernel = route_tokens<16>;
  if (fits(8)) kernel = route_tokens<8>;
  if (fits(4)) kernel = route_tokens<4>;
  launch_kernel(kernel,
                {.blocks = ceil_div(params.logits.count(), warps),
                 .threads = static_cast<unsigned>(warps * kWarp),
                 .shared_bytes = static_cast<int>(warps * bytes)},
                stream,
                Routing{params, Divisor(params.experts / params.groups),
                        static_cast<int>(expert_floats), static_cast<int>(floats)});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(route_tokens, RouteTokensParams, launch)

}  // namespace tilewright::cuda
