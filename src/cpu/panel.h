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

#include <array>
#include <span>

#include "core/common.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

inline constexpr int64_t kPanelWidth = 16;

/// Depth steps in one line.
constexpr int64_t line_depth(DType dtype) { return kCacheLine / kPanelWidth / size_of(dtype); }

/// Depth steps that a channel keeps together.
constexpr int64_t group_depth(DType dtype) { return dtype == DType::kBFloat16 ? 2 : 1; }

/// The size of a panel, and so also the offset of a depth that starts a group.
constexpr int64_t panel_bytes(DType dtype, int64_t depth) {
  return depth * kPanelWidth * size_of(dtype);
}

using ChannelRows = std::array<const std::byte*, kPanelWidth>;

/// Fills a panel from 16 rows of `depth` elements, one per channel. Zeros complete the last line.
void pack_channels(DType dtype, std::byte* panel, const ChannelRows& rows, int64_t depth);

/// Writes, or reads, the `depth` elements of one channel.
void put_channel(DType dtype, std::byte* panel, int64_t channel, const std::byte* row,
                 int64_t depth);
void get_channel(DType dtype, std::byte* row, const std::byte* panel, int64_t channel,
                 int64_t depth);

/// Panels at equal distances, which together hold `channels` channels.
struct PanelRun {
  std::byte* first;
  int64_t stride;  ///< In bytes.
  int64_t channels;
};

/// Writes depth steps from `first_step` on, each from a row with an element for every channel.
/// A null row writes zeros. Channels that complete the last panel become zero.
void put_steps(DType dtype, const PanelRun& panels, int64_t first_step,
               std::span<const std::byte* const> rows);

}  // namespace tilewright::cpu
