// The panel: the one form in which weights, keys and values reach a matrix multiplier.
//
// A panel is 16 channels (output columns) by any depth (the summed dimension), stored depth first
// so that a multiplier reads it front to back. bf16 keeps two depth steps of a channel together,
// as the dot-product and tile instructions want:
//
//   bf16          | c0d0 c0d1 c1d0 c1d1 … c15d0 c15d1 | c0d2 c0d3 … |
//   other types   | c0d0 c1d0 … c15d0 | c0d1 c1d1 … c15d1 | …
//
// A line is 64 bytes of a panel. The layout is the same at every CPU level.
#pragma once

#include "core/common.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

inline constexpr int64_t kPanelWidth = 16;

/// Depth steps in one line.
constexpr int64_t line_depth(DType dtype) {
  return ceil_div(kCacheLine / kPanelWidth, size_of(dtype));
}

/// Depth steps that a channel keeps together.
constexpr int64_t group_depth(DType dtype) { return dtype == DType::kBFloat16 ? 2 : 1; }

/// The size of a panel, and so also the offset of a depth that starts a group.
constexpr int64_t panel_bytes(DType dtype, int64_t depth) {
  return depth * kPanelWidth * size_of(dtype);
}

/// Panels at equal distances, which together hold `channels` channels.
struct PanelRun {
  std::byte* first;
  int64_t stride;  ///< In bytes.
  int64_t channels;
};

}  // namespace tilewright::cpu
