// A counting sort in which a block takes a tile of routes, and each of its warps a run of them.
//
// A route's position is its expert's start, plus the routes to that expert in earlier tiles, in
// earlier warps, and before it in its own warp. A thread adds up the first three for one expert, so
// a block goes through the experts in windows of its own size. With several tiles, a launch of its
// own first counts each tile's routes.
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "cuda/scratch.cuh"
#include "cuda/team.cuh"
#include "ops/routing/cuda/routing.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kMaxSteps = 4;  // The routes of one thread.
constexpr int kTileRoutes = kMaxThreads * kMaxSteps;

struct Sort {
  SortRoutesParams params;
  Guard in_range;
  int* tile_counts;  ///< `[tiles, experts]`, if there are several tiles.
  int steps;
  int warps;   ///< Those that have routes.
  int window;  ///< Experts.
};

/// `[warps, window]`: the routes of each warp to each expert, and then those of earlier warps.
using Tally = std::uint16_t;

/// One thread's routes.
struct Routes {
  int first;
  int experts[kMaxSteps];
  int ranks[kMaxSteps];  ///< Among its warp's routes to the same expert.

  TILEWRIGHT_DEVICE void load(const Sort& work) {
    const RouteIds& given = work.params.given;
    const auto count = static_cast<int>(given.routes.size());
    first = static_cast<int>(blockIdx.x) * kTileRoutes + warp_index() * work.steps * kWarp +
            lane_index();
    int64_t ids[kMaxSteps];
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      ids[step] = step < work.steps && route(step) < count ? given.id_of(route(step)) : -1;
    }
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      experts[step] = given.expert_with(ids[step]);
      work.in_range.holds(work.params.id_rule == nullptr || ids[step] < given.experts.end,
                          ids[step]);
    }
  }

  [[nodiscard]] TILEWRIGHT_DEVICE int route(int step) const { return first + step * kWarp; }

  /// Finds the ranks of those in `window`, and leaves the warp's counts in `tallies`.
  TILEWRIGHT_DEVICE void rank(RangeOf<int> window, int steps, Tally* tallies) {
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      if (step >= steps) break;
      const bool inside = window.contains(experts[step]);
      const int column = inside ? experts[step] - window.begin : -1;
      const unsigned peers = __match_any_sync(kAllLanes, column);
      const int earlier = __popc(peers & ((1U << lane_index()) - 1));
      if (inside) ranks[step] = tallies[column] + earlier;
      __syncwarp();
      if (inside && earlier == 0) tallies[column] = ranks[step] + __popc(peers);
      __syncwarp();
    }
  }
};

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
    return Before{carry.positions + __reduce_add_sync(kAllLanes, counts ? other.positions : 0),
                  carry.active + __reduce_add_sync(kAllLanes, counts ? other.active : 0)};
  };
  const Before warp = sum_if(lane_index() < threadIdx.x / kWarp);
  carry = sum_if(true);
  return {warp.positions + through_own - positions,
          warp.active + __popc(lanes & ((1U << lane_index()) - 1))};
}

/// An expert of the window, in shared memory.
struct Share {
  int start;
  int count;
  int earlier;  ///< Its routes in earlier tiles.
};

TILEWRIGHT_DEVICE Share count_tiles(const Sort& work, int expert) {
  Share share{};
#pragma unroll 16
  for (unsigned tile = 0; tile < gridDim.x; ++tile) {
    const int count = work.tile_counts[tile * work.params.given.experts.size() + expert];
    share.count += count;
    if (tile < blockIdx.x) share.earlier += count;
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

template <bool kOnlyCounts>
__global__ void __launch_bounds__(kMaxThreads) sort_tiles(const __grid_constant__ Sort work) {
  __shared__ Share shares[kMaxThreads];
  const SortRoutesParams& params = work.params;
  const auto experts = static_cast<int>(params.given.experts.size());
  const auto column = static_cast<int>(threadIdx.x);
  Tally* const tallies = &dynamic_shared<Tally>();
  Tally* const own_tallies = tallies + warp_index() * work.window;
  const bool has_routes = warp_index() < work.warps;
  const auto clear = [&] {
    for (int i = lane_index(); has_routes && i < work.window; i += kWarp) own_tallies[i] = 0;
    __syncwarp();
  };
  clear();
  shares[column].start = static_cast<int>(touch_parameters(work));
  await_inputs();
  Routes routes;
  routes.load(work);
  Before carry{};
  for (int first = 0; first < experts; first += work.window) {
    const RangeOf<int> window{first, min(first + work.window, experts)};
    if (first > 0) {
      __syncthreads();
      clear();
    }
    if (has_routes) routes.rank(window, work.steps, own_tallies);
    __syncthreads();
    const bool has_expert = column < window.size();
    Share share{.count = has_expert ? accumulate(tallies + column, work.warps, work.window) : 0};
    if constexpr (kOnlyCounts) {
      if (has_expert)
        work.tile_counts[int64_t{blockIdx.x} * experts + first + column] = share.count;
    } else {
      if (has_expert && gridDim.x > 1) share = count_tiles(work, first + column);
      const Before before = scan(has_expert ? params.span(share.count) : 0, share.count > 0, carry);
      share.start = before.positions;
      shares[column] = share;
      if (has_expert && blockIdx.x == 0) describe(params, first + column, share.count, before);
      __syncthreads();
#pragma unroll
      for (int step = 0; step < kMaxSteps; ++step) {
        if (!window.contains(routes.experts[step])) continue;
        const int own = routes.experts[step] - first;
        const int rank = shares[own].earlier + own_tallies[own] + routes.ranks[step];
        const bool kept = params.kept(rank + 1) > rank;
        if (kept) params.order.set(shares[own].start + rank, routes.route(step));
        routes.ranks[step] = kept ? shares[own].start + rank : -1;
      }
      if (pads(params)) pad(params, window, shares);
    }
  }
  if constexpr (!kOnlyCounts) {
#pragma unroll
    for (int step = 0; step < kMaxSteps; ++step) {
      if (step >= work.steps || routes.route(step) >= params.positions.count()) break;
      params.positions.set(routes.route(step), routes.experts[step] < 0 ? -1 : routes.ranks[step]);
    }
    if (blockIdx.x > 0) return;
    if (params.total && column == 0) params.total.set(0, carry.positions);
    for (int64_t row = carry.active + column; row < params.active_ids.count(); row += blockDim.x) {
      params.active_ids.set(row, 0);
      params.active_counts.set(row, 0);
    }
  }
}

void launch(const SortRoutesParams& params, cudaStream_t stream) {
  const int64_t count = sort_scratch_count(params.given.routes.size(), params.given.experts.size());
  if (count == 0) return sort_routes(params, nullptr, stream);
  const Scratch scratch(stream, count * sizeof(int));
  sort_routes(params, reinterpret_cast<int*>(scratch.data()), stream);
}

struct Unsort {
  UnsortRoutesParams params;
  Guard fits{"unsort_routes: `total` must stay within `order` and `block_experts`"};

  TILEWRIGHT_DEVICE void operator()(int64_t /*row*/, int64_t position) const {
    const int64_t total = params.total[0];
    if (fits.holds(total >= 0 && total <= params.room(), total) && position < total) {
      params.unsort(position);
    }
  }
};

void launch(const UnsortRoutesParams& params, cudaStream_t stream) {
  for_each_piece(1, std::max<int64_t>(params.room(), 1), stream, Unsort{params});
}

}  // namespace

int64_t sort_scratch_count(int64_t routes, int64_t experts) {
  return routes > kTileRoutes ? ceil_div(routes, kTileRoutes) * experts : 0;
}

void sort_routes(const SortRoutesParams& params, int* scratch, cudaStream_t stream) {
  const int64_t routes = std::max<int64_t>(params.given.routes.size(), 1);
  const int64_t tile = std::min<int64_t>(routes, kTileRoutes);
  const auto steps = static_cast<int>(ceil_div(tile, kMaxThreads));
  const auto warps = static_cast<int>(ceil_div(tile, int64_t{steps} * kWarp));
  const auto window = static_cast<int>(
      std::clamp<int64_t>(round_up(params.given.experts.size(), kWarp), kWarp, kMaxThreads));
  const Grid grid{.blocks = ceil_div(routes, kTileRoutes),
                  .threads = pads(params) ? kMaxThreads : std::max(window, warps * kWarp),
                  .shared_bytes = static_cast<int>(warps * window * sizeof(Tally))};
  const Sort work{params, Guard(params.id_rule), scratch, steps, warps, window};
  if (grid.blocks > 1) launch_kernel(sort_tiles<true>, grid, stream, work);
  launch_kernel(sort_tiles<false>, grid, stream, work);
}

TILEWRIGHT_CUDA_ENTRY(sort_routes, SortRoutesParams, launch)
TILEWRIGHT_CUDA_ENTRY(unsort_routes, UnsortRoutesParams, launch)

}  // namespace tilewright::cuda
