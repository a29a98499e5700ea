// Attributes and integer helpers that every layer uses, on the host and on the device.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define TILEWRIGHT_INLINE __host__ __device__ __forceinline__
#define TILEWRIGHT_HOST_DEVICE TILEWRIGHT_INLINE
#else
#define TILEWRIGHT_HOST_DEVICE inline
#define TILEWRIGHT_INLINE inline __attribute__((always_inline))
#endif

// For a host and device template whose callback may be for just one of them.
#ifdef __NVCC__
#define TILEWRIGHT_ANY_CALLEE _Pragma("nv_exec_check_disable")
#else
#define TILEWRIGHT_ANY_CALLEE
#endif

// For loops over register arrays, which stay in registers only if every index is a constant.
#define TILEWRIGHT_UNROLL _Pragma("GCC unroll 32")

namespace tilewright {

using std::int64_t;

inline constexpr int64_t kCacheLine = 64;

// These take non-negative values.
TILEWRIGHT_INLINE constexpr int64_t ceil_div(int64_t value, int64_t step) {
  return (value + step - 1) / step;
}
TILEWRIGHT_INLINE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_div(value, step) * step;
}
TILEWRIGHT_INLINE constexpr int64_t round_down(int64_t value, int64_t step) {
  return value / step * step;
}

/// The integers from `begin` up to, but not including, `end`.
template <class Index>
struct RangeOf {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] TILEWRIGHT_INLINE Index size() const { return end - begin; }
  [[nodiscard]] TILEWRIGHT_INLINE bool empty() const { return end <= begin; }
  [[nodiscard]] TILEWRIGHT_INLINE bool contains(Index value) const {
    return begin <= value && value < end;
  }
  [[nodiscard]] TILEWRIGHT_INLINE RangeOf within(RangeOf other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
  [[nodiscard]] TILEWRIGHT_INLINE RangeOf rounded_out(Index step) const {
    return {begin / step * step, (end + step - 1) / step * step};
  }
};

using Range = RangeOf<int64_t>;

/// Piece `index` when `count` items are cut into `pieces` nearly equal pieces.
TILEWRIGHT_INLINE Range share_of(int64_t count, int64_t pieces, int64_t index) {
  return {count * index / pieces, count * (index + 1) / pieces};
}

}  // namespace tilewright
