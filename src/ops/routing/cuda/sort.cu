// A counting sort in which a thread takes a route, and a block a tile of them.
//
// A route's position is its expert's start, plus the routes to that expert in earlier tiles, in
// earlier warps, and in earlier lanes. A thread adds up the first three for one expert, so a block
// goes through the experts in windows of its own size. Blocks exchange nothing: each counts the
// other tiles of its batch again, which is quicker than a launch. Only several batches need one
// more.
#include "cuda/guard.cuh"
#include "cuda/scratch.cuh"
#include "cuda/team.cuh"
#include "ops/routing/cuda/routing.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kTileRoutes = kMaxThreads;
constexpr int kBatchRoutes = 8 * kTileRoutes;

struct Sort {
  SortRoutesParams params;
  Guard in_range;
  int* batch_counts;  ///< `[batches, experts]`, if there are several batches.
  int batches;
  int routes;
  int experts;
  int warps;   ///< Those of a block that have routes.
  int window;  ///< Experts.

  [[nodiscard]] TILEWRIGHT_DEVICE RangeOf<int> window_from(int first) const {
    return {first, min(first + window, experts)};
  }
};

/// `[warps, window]`: the routes of each warp to each expert, and then those of earlier warps.
using Tally = std::uint16_t;

/// The lanes that have the same `value`, of `bits` bits. With many distinct values, these votes are
/// several times faster than `__match_any_sync`.
TILEWRIGHT_DEVICE unsigned lanes_with(int value, int bits) {
  unsigned lanes = kAllLanes;
#pragma unroll 4
  for (int bit = 0; bit < bits; ++bit) {
    const int own = value >> bit & 1;
    lanes &= __ballot_sync(kAllLanes, own) ^ (own - 1U);
  }
  return lanes;
}

TILEWRIGHT_DEVICE int count_earlier(unsigned lanes) {
  return __popc(lanes & ((1U << lane_index()) - 1));
}

/// An expert's place in a window, or -1.
TILEWRIGHT_DEVICE int column_of(int expert, RangeOf<int> window) {
  return window.contains(expert) ? expert - window.begin : -1;
}

/// Returns a route's rank among its warp's routes to the same expert, and leaves their count in the
/// warp's `tallies`, which were zero.
TILEWRIGHT_DEVICE int rank_in_warp(int expert, RangeOf<int> window, Tally* tallies) {
  const int column = column_of(expert, window);
  const bool inside = column >= 0;
  const unsigned peers = __ballot_sync(kAllLanes, inside ? 1 : 0) &
                         lanes_with(column, kWarp - __clz(window.size() - 1));
  const int rank = count_earlier(peers);
  if (inside && rank == 0) tallies[column] = __popc(peers);
  return rank;
}

/// Turns one expert's counts into those of earlier warps, and returns their sum.
TILEWRIGHT_DEVICE int accumulate(Tally* column, int warps, int stride) {
  constexpr int kTogether = 8;  // Loads in flight, which cannot pass the stores.
  int sum = 0;
  for (int first = 0; first < warps; first += kTogether) {
    int counts[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      counts[i] = first + i < warps ? column[(first + i) * stride] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i < warps) column[(first + i) * stride] = sum;
      sum += counts[i];
    }
  }
  return sum;
}

/// What comes before an expert.
struct Before {
  int positions;
  int active;
};

/// Returns `carry` plus the values of earlier threads, and adds those of all threads to `carry`.
TILEWRIGHT_DEVICE Before scan(int positions, bool active, Before& carry) {
  __shared__ Before of_warps[kWarp];
  const unsigned lanes = __ballot_sync(kAllLanes, active ? 1 : 0);
  const int through_own = running_sum(positions);
  if (lane_index() == kWarp - 1) of_warps[threadIdx.x / kWarp] = {through_own, __popc(lanes)};
  __syncthreads();
  const Before other = lane_index() * kWarp < blockDim.x ? of_warps[lane_index()] : Before{};
  const auto sum_if = [&](bool counts) {
    const auto sum = [&](int value) {
      return static_cast<int>(__reduce_add_sync(kAllLanes, counts ? value : 0));
    };
    return Before{carry.positions + sum(other.positions), carry.active + sum(other.active)};
  };
  const Before warp = sum_if(lane_index() < threadIdx.x / kWarp);
  carry = sum_if(true);
  return {warp.positions + through_own - positions, warp.active + count_earlier(lanes)};
}

/// An expert of the window, in shared memory.
struct Share {
  int start;
  int count;
  int earlier;  ///< Its routes in earlier tiles.
};

/// Adds `routes` to the shares of their experts. Those before `tile` are `earlier` ones.
TILEWRIGHT_DEVICE void count_into(Share* shares, const Sort& work, RangeOf<int> window,
                                  RangeOf<int> routes, RangeOf<int> tile) {
  const RouteIds& given = work.params.given;
#pragma unroll 4
  for (int route = routes.begin + static_cast<int>(threadIdx.x); route < routes.end;
       route += kTileRoutes) {
    if (tile.contains(route)) continue;
    const int column = column_of(given.expert_with(given.id_of(route)), window);
    if (column < 0) continue;
    Share& share = shares[column];
    atomicAdd(route < tile.begin ? &share.earlier : &share.count, 1);
  }
}

/// Completes what `count_into` left, given the block's own routes to the expert.
TILEWRIGHT_DEVICE Share with_all_tiles(Share share, const Sort& work, int expert, int own) {
  if (work.batches == 1)
    return {.count = share.earlier + own + share.count, .earlier = share.earlier};
  const auto own_batch = static_cast<int>(blockIdx.x / (kBatchRoutes / kTileRoutes));
#pragma unroll 16
  for (int batch = 0; batch < work.batches; ++batch) {
    const int count = work.batch_counts[int64_t{batch} * work.experts + expert];
    share.count += count;
    share.earlier += batch < own_batch ? count : 0;
  }
  return share;
}

TILEWRIGHT_DEVICE void describe(const SortRoutesParams& params, int expert, int count,
                                Before before) {
  if (params.ends) params.ends.set(expert, before.positions + params.span(count));
  if (params.counts) params.counts.set(expert, count);
  if (params.active_ids && count > 0) {
    params.active_ids.set(before.active, params.given.experts.begin + expert);
    params.active_counts.set(before.active, count);
  }
}

/// Writes the window's padding and the owners of its blocks. Each few lanes of the grid take one
/// expert.
TILEWRIGHT_DEVICE void pad(const SortRoutesParams& params, RangeOf<int> window,
                           const Share* shares) {
  constexpr int kTeam = 8;
  const auto rank = static_cast<int>(threadIdx.x % kTeam);
  for (auto column = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / kTeam);
       column < window.size(); column += static_cast<int>(gridDim.x * blockDim.x / kTeam)) {
    const Share share = shares[column];
    const int end = share.start + params.span(share.count);
    for (int position = share.start + params.kept(share.count) + rank; position < end;
         position += kTeam) {
      params.order.set(position, params.padding);
    }
    const int last = params.block_experts ? end / params.block_size : 0;
    for (int block = share.start / params.block_size + rank; block < last; block += kTeam) {
      params.block_experts.set(block, params.given.experts.begin + window.begin + column);
    }
  }
}

TILEWRIGHT_INLINE bool pads(const SortRoutesParams& params) {
  return params.capacity > 0 || params.block_size > 1 || params.block_experts;
}

/// Writes what follows the last expert.
TILEWRIGHT_DEVICE void finish(const SortRoutesParams& params, Before all) {
  if (params.total && threadIdx.x == 0) params.total.set(0, all.positions);
  for (int64_t row = all.active + threadIdx.x; row < params.active_ids.count(); row += blockDim.x) {
    params.active_ids.set(row, 0);
    params.active_counts.set(row, 0);
  }
}

__global__ void __launch_bounds__(kMaxThreads) count_batches(const __grid_constant__ Sort work) {
  __shared__ Share shares[kMaxThreads];
  const int first = static_cast<int>(blockIdx.x) * kBatchRoutes;
  int* const counts = work.batch_counts + int64_t{blockIdx.x} * work.experts;
  await_inputs();
  for (auto window = work.window_from(0); !window.empty(); window = work.window_from(window.end)) {
    shares[threadIdx.x] = {};
    __syncthreads();
    count_into(shares, work, window, {first, min(first + kBatchRoutes, work.routes)}, {});
    __syncthreads();
    const int expert = window.begin + static_cast<int>(threadIdx.x);
    if (window.contains(expert)) counts[expert] = shares[threadIdx.x].count;
  }
}

/// Returns the position of the thread's route, if its `expert` is in the window and has room.
TILEWRIGHT_DEVICE int sort_window(const Sort& work, RangeOf<int> window, int expert, Share* shares,
                                  Before& carry) {
  const SortRoutesParams& params = work.params;
  const int first = static_cast<int>(blockIdx.x) * kTileRoutes;
  Tally* const tallies = &dynamic_shared<Tally>() + warp_index() * work.window;
  int rank = warp_index() < work.warps ? rank_in_warp(expert, window, tallies) : 0;
  if (gridDim.x > 1) {
    const RangeOf<int> others{first & -kBatchRoutes, work.batches == 1 ? work.routes : first};
    count_into(shares, work, window, others, {first, first + kTileRoutes});
  }
  __syncthreads();
  const int own = window.begin + static_cast<int>(threadIdx.x);
  Share share{};
  if (window.contains(own)) {
    const int count = accumulate(&dynamic_shared<Tally>() + threadIdx.x, work.warps, work.window);
    share = with_all_tiles(shares[threadIdx.x], work, own, count);
  }
  const Before before =
      scan(window.contains(own) ? params.span(share.count) : 0, share.count > 0, carry);
  share.start = before.positions;
  shares[threadIdx.x] = share;
  if (window.contains(own) && blockIdx.x == 0) describe(params, own, share.count, before);
  __syncthreads();
  if (pads(params)) pad(params, window, shares);
  const int column = column_of(expert, window);
  if (column < 0) return -1;
  share = shares[column];
  rank += share.earlier + tallies[column];
  return params.kept(rank + 1) > rank ? share.start + rank : -1;
}

__global__ void __launch_bounds__(kMaxThreads, 1) sort_tiles(const __grid_constant__ Sort work) {
  __shared__ Share shares[kMaxThreads];
  const SortRoutesParams& params = work.params;
  const auto clear = [&](unsigned unused) {
    shares[threadIdx.x] = {.start = static_cast<int>(unused)};
    auto* const pairs = &dynamic_shared<unsigned>();
    for (unsigned i = threadIdx.x; i < work.warps * work.window / 2; i += blockDim.x) pairs[i] = 0;
    __syncthreads();
  };
  clear(touch_parameters(work));
  await_inputs();
  const auto route = static_cast<int>(blockIdx.x * kTileRoutes + threadIdx.x);
  const int64_t id = route < work.routes ? params.given.id_of(route) : -1;
  work.in_range.holds(params.id_rule == nullptr || id < params.given.experts.end, id);
  const int expert = params.given.expert_with(id);
  int position = -1;
  Before carry{};
  for (auto window = work.window_from(0); !window.empty(); window = work.window_from(window.end)) {
    if (window.begin > 0) {
      __syncthreads();
      clear(0);
    }
    position = max(position, sort_window(work, window, expert, shares, carry));
  }
  if (position >= 0) params.order.set(position, route);
  if (route < params.positions.count()) params.positions.set(route, position);
  if (blockIdx.x == 0) finish(params, carry);
}

void launch(const SortRoutesParams& params, cudaStream_t stream) {
  const int64_t count = sort_scratch_count(params.given.routes.size(), params.given.experts.size());
  if (count == 0) return sort_routes(params, nullptr, stream);
  const Scratch scratch(stream, count * sizeof(int));
  sort_routes(params, reinterpret_cast<int*>(scratch.data()), stream);
}

}  // namespace

int64_t sort_scratch_count(int64_t routes, int64_t experts) {
  return routes > kBatchRoutes ? ceil_div(routes, kBatchRoutes) * experts : 0;
}

void sort_routes(const SortRoutesParams& params, int* scratch, cudaStream_t stream) {
  const int64_t routes = params.given.routes.size();
  const int64_t experts = params.given.experts.size();
  const auto threads_for = [](int64_t count) {
    return static_cast<int>(std::clamp<int64_t>(round_up(count, kWarp), kWarp, kMaxThreads));
  };
  const auto blocks_of = [&](int size) { return std::max<int64_t>(ceil_div(routes, size), 1); };
  const Sort work{.params = params,
                  .in_range = Guard(params.id_rule),
                  .batch_counts = scratch,
                  .batches = static_cast<int>(blocks_of(kBatchRoutes)),
                  .routes = static_cast<int>(routes),
                  .experts = static_cast<int>(experts),
                  .warps = threads_for(routes) / kWarp,
                  .window = threads_for(experts)};
  if (work.batches > 1) {
    launch_kernel(count_batches, {.blocks = work.batches, .threads = kMaxThreads}, stream, work);
  }
  launch_kernel(sort_tiles,
                {.blocks = blocks_of(kTileRoutes),
                 .threads = pads(params) ? kMaxThreads : threads_for(std::max(routes, experts)),
                 .shared_bytes = static_cast<int>(work.warps * work.window * sizeof(Tally))},
                stream, work);
}

TILEWRIGHT_CUDA_ENTRY(sort_routes, SortRoutesParams, launch)

}  // namespace tilewright::cuda
