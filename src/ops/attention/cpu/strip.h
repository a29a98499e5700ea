// What the attention loop asks of a loader, which presents a tile of keys to the multiplier:
//
//   load(keys, next_keys)            makes `keys`, which lie in one tile, current, and returns
//                                    those that there are. `next_keys` will probably follow
//   multiply_keys(strip, columns)    sums[row][key - columns.begin] = left[row] · key
//   multiply_values(strip, columns)  sums[row] += Σ left[row][key - columns.begin] · value
//
// Memory outside the tile's keys may hold anything, so it is either not read or ends up only in
// scores that the softmax masks.
#pragma once

#include "cpu/multiply/multiplier.h"

namespace tilewright::cpu {

/// A tile's columns, and the ranges that strips ask for, are rounded out to multiples of this.
inline constexpr int64_t kColumnStep = kDepthPadding;

/// The rows whose scores for a tile fit in L1.
constexpr int64_t short_strip_rows(const Multiplier& multiplier) {
  return round_down(32, multiplier.tile_rows);
}

/// Rows on the left of a product, and where their sums go.
struct Strip {
  const std::byte* left;
  int64_t left_stride;
  int64_t rows;
  float* sums;
  int64_t sums_stride;
};

}  // namespace tilewright::cpu
