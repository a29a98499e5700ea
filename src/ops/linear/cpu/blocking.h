// How a linear layer is cut into tasks. No choice made here changes a bit of the result.
#pragma once

#include "cpu/multiply/multiplier.h"

namespace tilewright::cpu {

/// How weights reach the multiplier.
enum class PanelSource : std::uint8_t {
  kInPlace,
  kTransposed,  ///< Through scratch, from rows that the hardware prefetches.
  kDecoded,     ///< Through scratch, by a decoder or a copy that prefetches.
};

struct GemmShape {
  int64_t rows;
  bool is_alone;     ///< Whether one worker runs all tasks.
  int64_t channels;  ///< Rows of the weight.
  int64_t depth;
  int64_t width;  ///< Columns of the result: `channels`, or half as many behind a gate.
  PanelSource source;
  int64_t depth_step = kDepthPadding;  ///< Depth blocks are multiples of this.
  int64_t streaming_depth = 0;         ///< If set, bounds the depth block of a stream.
  int64_t panels = 0;                  ///< If set, how many panels a task should read side by side.
};

/// A task is a block of rows by a block of result columns, summed in blocks of depth.
struct Blocking {
  /// The most panels in one task. An odd split between gates and ups can add one.
  static constexpr int64_t kMaxPanels = 128;

  /// Of the widest tile that many rows use, and so of the usual task.
  static constexpr int64_t kTileChannels = 4 * kPanelWidth;

  Blocking(const GemmShape& shape, const Multiplier& multiplier);

  [[nodiscard]] int64_t tasks() const { return column_blocks * row_blocks; }
  [[nodiscard]] Range rows_of(int64_t task) const;
  [[nodiscard]] Range columns_of(int64_t task) const;

  GemmShape shape;
  int workers;
  bool streaming;  ///< All rows fit one pass, so each weight is read once, straight from memory.
  int64_t depth_block;
  int64_t row_block;
  int64_t row_blocks;
  int64_t column_unit;  ///< Column blocks are cut at multiples of this.
  int64_t column_blocks;
  int64_t slots;  ///< The most panels that a task of this product has.
};

}  // namespace tilewright::cpu
