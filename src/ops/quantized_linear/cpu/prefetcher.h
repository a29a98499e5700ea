// Prefetching for unpackers. They read a little from each of many rows, which memory serves slowly,
// so meanwhile they ask for what comes next in the order of its addresses.
#pragma once

#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// A cursor in a rectangle of memory. Without a `width`, it follows a straight line.
struct Prefetcher {
  const std::byte* address = nullptr;
  int64_t left = 1;  ///< Bytes, in this row.
  int64_t width = 0;
  int64_t stride = 0;
  /// How far it moves for each cache line that is unpacked: less than a line, if the multiplier
  /// prefetches the rest.
  int64_t step = 0;

  TILEWRIGHT_INLINE void advance(int lines) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < lines; ++i) prefetch(address + i * step);
    address += lines * step;
    left -= lines * step;
    if (left <= 0) [[unlikely]] {
      address += stride - width;
      left += width;
    }
  }
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
