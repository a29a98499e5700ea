#include "core/workspace.h"
#include "cpu/dispatch.h"
#include "cpu/multiply/multiplier.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/probe/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

// One stream does not reach the limit: a core's prefetcher keeps more reads in flight over several.
template <>
void run(const ProbeReadParams& params) {
  constexpr int kStreams = 8;
  parallel_ranges(params.bytes / kCacheLine, thread_count(), [&](Range lines, int /*worker*/) {
    const std::byte* const first = params.memory + lines.begin * kCacheLine;
    const int64_t stream_bytes = lines.size() / kStreams * kCacheLine;
    I32 seen{};
    for (int64_t offset = 0; offset < stream_bytes; offset += kCacheLine) {
      TILEWRIGHT_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        seen |= load_words(first + stream * stream_bytes + offset, Full{});
      }
    }
    asm volatile("" : : "x"(seen));
  });
}

template <>
void run(const ProbeMultiplyParams& params) {
  constexpr int64_t kPanels = 4;
  constexpr int64_t kDepth = 1024;
  constexpr int64_t kColumns = kPanels * kPanelWidth;
  const Multiplier& multiplier = select_multiplier(params.dtype, params.dtype);
  const int64_t rows = multiplier.tile_rows;
  // Rows overlap and all panels are one, which keeps even this depth inside a small L1.
  const int64_t depth = kDepth / size_of(params.dtype);
  const int64_t bytes = panel_bytes(params.dtype, depth);
  const int workers = thread_count();
  Workspace workspace;
  auto* const operands = workspace.take<std::byte>(bytes);
  std::fill_n(operands, bytes, std::byte{0x3C});  // An ordinary number in every float format.
  const auto sums = workspace.take_each<float>(workers, round_up(rows, kRowPadding) * kColumns);
  const std::byte* const panels[kPanels] = {operands, operands, operands, operands};

  const int64_t products = ceil_div(params.operations, 2 * rows * kColumns * depth);
  parallel_ranges(products, workers, [&](Range share, int worker) {
    const MultiplierScope scope(multiplier, rows);
    for (int64_t left = share.size(); left > 0; --left) {
      multiplier.multiply({.left = operands,
                           .left_stride = kCacheLine,
                           .rows = rows,
                           .panels = panels,
                           .upcoming = panels,
                           .panel_count = kPanels,
                           .depth = depth,
                           .sums = sums[worker],
                           .sums_stride = kColumns,
                           .accumulate = false});
    }
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
