// Neighbouring threads that share one row or group. Small teams share a warp and a block.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/warp.cuh"

namespace tilewright::cuda {

inline constexpr int kMinThreads = 128;
inline constexpr int kMaxThreads = 1024;

/// The size of a team in which a thread has one of `pieces`, as far as a block allows.
inline unsigned team_size_for(int64_t pieces) {
  return std::bit_ceil<unsigned>(std::min<int64_t>(pieces, kMaxThreads));
}

/// A block for each few of `teams`, with a team along x.
inline Grid grid_of_teams(int64_t teams, unsigned size) {
  const dim3 threads(size, ceil_div(kMinThreads, size));
  return {.blocks = ceil_div(teams, threads.y), .threads = threads};
}

/// Combines the values of each `size` threads, a power of two, in a fixed order. Each of them gets
/// the result. The whole block takes part, and must meet at a barrier before it calls this again.
template <class Combine>
TILEWRIGHT_DEVICE float combine_team(float value, unsigned size, const Combine& combine) {
  __shared__ float of_warps[kMaxThreads / kWarp];
  if (size <= kWarp) return combine_lanes(value, size, 1, combine);
  const unsigned warps = size / kWarp;
  const unsigned warp = (threadIdx.y * blockDim.x + threadIdx.x) / kWarp;
  value = combine_lanes(value, kWarp, 1, combine);
  if (threadIdx.x % kWarp == 0) of_warps[warp] = value;
  __syncthreads();
  return combine_lanes(of_warps[(warp & -warps) + (threadIdx.x & (warps - 1))], warps, 1, combine);
}

}  // namespace tilewright::cuda
