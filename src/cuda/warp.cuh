// What the lanes of a warp do together. All 32 must take part.
#pragma once

#include "cuda/launch.cuh"

namespace tilewright::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = ~0U;

/// For blocks of one dimension.
TILEWRIGHT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

/// The shuffle tells the compiler that all lanes agree, so it can use uniform registers.
TILEWRIGHT_DEVICE int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
}

template <class T>
TILEWRIGHT_DEVICE T from_lane(T value, int lane) {
  if constexpr (std::is_pointer_v<T>) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle moves only numbers.
    return reinterpret_cast<T>(from_lane(reinterpret_cast<std::uintptr_t>(value), lane));
  } else {
    return __shfl_sync(kAllLanes, value, lane);
  }
}

/// Combines the values of `lanes` lanes that are `step` apart, both powers of two, in a fixed
/// order. Each of them gets the result.
template <class T, class Combine>
TILEWRIGHT_DEVICE T combine_lanes(T value, int lanes, int step, const Combine& combine) {
  for (int distance = step * lanes / 2; distance >= step; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
TILEWRIGHT_DEVICE T sum_over(T value, int lanes = kWarp, int step = 1) {
  return combine_lanes(value, lanes, step, [](T a, T b) { return a + b; });
}

template <class T>
TILEWRIGHT_DEVICE T max_over(T value, int lanes = kWarp, int step = 1) {
  return combine_lanes(value, lanes, step, [](T a, T b) { return max(a, b); });
}

/// The sum of this lane's value and those of the lanes before it.
template <class T>
TILEWRIGHT_DEVICE T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

TILEWRIGHT_DEVICE bool any_lane(bool condition) {
  return __any_sync(kAllLanes, condition ? 1 : 0) != 0;
}

/// The first lane in which `condition` holds, or -1.
TILEWRIGHT_DEVICE int first_lane_where(bool condition) {
  return __ffs(static_cast<int>(__ballot_sync(kAllLanes, condition ? 1 : 0))) - 1;
}

}  // namespace tilewright::cuda
