#include "ops/linear/cpu/blocking.h"

#include <unistd.h>

#include <algorithm>

#include "cpu/threads.h"

namespace tilewright::cpu {
namespace {

// Waking a worker costs about as long as reading this many weights.
constexpr int64_t kWeightsPerWorker = 16384;
constexpr int64_t kWidePanels = 16;  // With many rows, the sums of more would leave the cache.
constexpr int64_t kTasksPerWorker = 4;

constexpr int64_t kLeftBytes = 32 << 10;
constexpr int64_t kMinBlockSteps = 16;     // Sums are stored and loaded again between blocks.
constexpr int64_t kUnpackedRowFactor = 4;  // Each row block packs its weights anew.

// How many interleaved streams a core reads fastest from DRAM.
int64_t memory_streams() { return __builtin_cpu_is("amd") ? 4 : 8; }

int64_t level2_bytes() {
  static const int64_t bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10);
  return bytes;
}

// The size of the fewest equal blocks that are no larger than about `limit`.
int64_t even_block(int64_t size, int64_t limit, int64_t step) {
  return round_up(ceil_div(size, ceil_div(size, limit)), step);
}

int64_t depth_limit(const GemmShape& shape, const Multiplier& multiplier) {
  // One pass's left rows stay in L1 while the weights stream past them. Those weights, and the
  // next block's as they arrive, take half of L2.
  const int64_t limit =
      std::min(kLeftBytes / (multiplier.tile_rows * size_of(multiplier.left)),
               level2_bytes() / 4 / panel_bytes(multiplier.right, multiplier.block_panels));
  if (shape.source == PanelSource::kTransposed) return limit;
  // Few rows wait for memory. In shallow blocks the weights stay in L1 between passes, so reading
  // them again takes no miss slots from the prefetches.
  // The longer more rows keep the core busy, the less that matters.
  const int64_t lines = shape.rows * std::max(shape.rows, kRowPadding) / 4;
  return std::min(limit, std::max(lines * line_depth(multiplier.right),
                                  kMinBlockSteps * multiplier.tile_depth));
}

bool streams(const GemmShape& shape, const Multiplier& multiplier) {
  return shape.source != PanelSource::kTransposed &&
         shape.rows <= std::min(multiplier.tile_rows, kRowPadding);
}

}  // namespace

Blocking::Blocking(const GemmShape& shape, const Multiplier& multiplier)
    : shape(shape),
      workers(shape.is_alone ? 1
                             : workers_for(shape.channels * shape.depth *
                                               ceil_div(shape.rows, multiplier.tile_rows),
                                           kWeightsPerWorker)),
      streaming(streams(shape, multiplier)) {
  const int64_t depth = std::max<int64_t>(shape.depth, 1);
  const int64_t gate_factor = shape.channels / shape.width;
  const int64_t usual_panels = streaming ? memory_streams() : multiplier.block_panels;

  const int64_t panels =
      std::max(streaming ? shape.panels : std::min(shape.panels, kWidePanels), usual_panels);
  slots = std::min(panels, ceil_div(shape.channels, kPanelWidth) + 1) + 1;
  const int64_t stream_limit = shape.streaming_depth > 0 ? shape.streaming_depth : depth;
  depth_block = even_block(depth, streaming ? stream_limit : depth_limit(shape, multiplier),
                           shape.depth_step);

  const int64_t row_limit =
      multiplier.block_rows * (shape.source == PanelSource::kInPlace ? 1 : kUnpackedRowFactor);
  row_block = even_block(shape.rows, row_limit, multiplier.tile_rows);
  const int64_t wanted = workers == 1 ? 1 : workers * kTasksPerWorker;
  const int64_t tiles = ceil_div(shape.width, kTileChannels);
  if (tiles < wanted) {
    row_block = std::min(row_block, even_block(shape.rows, ceil_div(shape.rows * tiles, wanted),
                                               multiplier.tile_rows));
  }
  row_blocks = ceil_div(shape.rows, row_block);

  const bool whole_tiles = tiles * row_blocks >= wanted && !streaming;
  column_unit = whole_tiles ? kTileChannels / gate_factor : kPanelWidth;
  const int64_t units = ceil_div(shape.width, column_unit);
  const int64_t fewest = ceil_div(units, panels * kPanelWidth / gate_factor / column_unit);
  column_blocks = std::min(units, round_up(fewest, ceil_div(workers, row_blocks)));
}

// Tasks that share weights are neighbours, so they tend to go to one worker.
Range Blocking::rows_of(int64_t task) const {
  const int64_t begin = task % row_blocks * row_block;
  return {begin, std::min(begin + row_block, shape.rows)};
}

Range Blocking::columns_of(int64_t task) const {
  const Range units =
      share_of(ceil_div(shape.width, column_unit), column_blocks, task / row_blocks);
  return {units.begin * column_unit, std::min(units.end * column_unit, shape.width)};
}

}  // namespace tilewright::cpu
