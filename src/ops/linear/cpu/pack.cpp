// Into and out of the packed weight layout.
#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/linear/cpu/weight_matrix.h"
#include "ops/linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 16384;

void pack_panel(const WeightMatrix& target, const WeightMatrix& source, int64_t panel) {
  if (target.is_packed(panel)) {
    source.panel(panel, {0, source.depth()}, target.packed_panel(panel));
    return;
  }
  const int64_t end = std::min((panel + 1) * kPanelWidth, source.channels());
  for (int64_t channel = panel * kPanelWidth; channel < end; ++channel) {
    std::memcpy(target.row(channel), source.row(channel), source.depth() * size_of(source.dtype()));
  }
}

}  // namespace

template <>
void run(const PackWeightParams& params) {
  const Rows sources(params.weight, params.weight.rank - 2);
  const Rows targets(params.packed, params.packed.rank - 2);
  for (int64_t matrix = 0; matrix < sources.count(); ++matrix) {
    const WeightMatrix source(params.weight, Layout::kRows, sources.row(matrix));
    const WeightMatrix target(params.packed, Layout::kPacked, targets.row(matrix));
    // `linear` shares panels out the same way, so a page is first touched by its later reader.
    parallel_ranges(source.panel_count(),
                    workers_for(source.channels() * source.depth(), kValuesPerWorker),
                    [&](Range panels, int /*worker*/) {
                      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
                        pack_panel(target, source, panel);
                      }
                    });
  }
}

template <>
void run(const GatherPackedRowsParams& params) {
  const WeightMatrix weight(params.packed, Layout::kPacked);
  const int64_t bytes = weight.depth() * size_of(weight.dtype());
  const int workers = workers_for(params.out.count() * weight.depth(), kValuesPerWorker);
  parallel_ranges(params.out.count(), workers, [&](Range rows, int /*worker*/) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t channel = params.indices[row];
      if (channel < 0) {
        std::memset(params.out.row(row), 0, bytes);
      } else if (weight.is_packed(channel / kPanelWidth)) {
        get_channel(weight.dtype(), params.out.row(row), weight.packed_panel(channel / kPanelWidth),
                    channel % kPanelWidth, weight.depth());
      } else {
        std::memcpy(params.out.row(row), weight.row(channel), bytes);
      }
    }
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
