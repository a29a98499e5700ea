#include "ops/linear/cpu/gemm.h"

#include "cpu/convert.h"
#include "cpu/threads.h"
#include "ops/activation/cpu/activate_run.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kRowsPerRound = 1024;  // Bounds the copy of x.
constexpr int64_t kCopiesPerWorker = 32768;

/// The weight channels behind a block of result columns, and the panels that hold them.
class ChannelBlock {
 public:
  ChannelBlock(const Epilogue& epilogue, Range columns) {
    const Gate gate = epilogue.activation.gate;
    const int64_t per_column = gate == Gate::kInterleaved ? 2 : 1;
    add({columns.begin * per_column, columns.end * per_column});
    if (gate == Gate::kHalves) add({columns.begin + epilogue.width, columns.end + epilogue.width});
  }

  struct Part {
    Range channels;
    int64_t offset;  ///< Of the first channel, in a row of sums.
  };

  /// One part, or the gates and then the ups.
  [[nodiscard]] std::span<const Part> parts() const { return {parts_, part_count_}; }
  [[nodiscard]] std::span<const int64_t> panels() const { return {panels_, panel_count_}; }

 private:
  void add(Range channels) {
    const auto first_slot = static_cast<int64_t>(panel_count_);
    parts_[part_count_++] = {channels, first_slot * kPanelWidth + channels.begin % kPanelWidth};
    for (int64_t panel = channels.begin / kPanelWidth; panel * kPanelWidth < channels.end;
         ++panel) {
      panels_[panel_count_++] = panel;
    }
  }

  Part parts_[2];
  int64_t panels_[kPanelSlots];
  std::size_t part_count_ = 0;
  std::size_t panel_count_ = 0;
};

void finish_row(const Epilogue& epilogue, float* sums, int64_t row, Range columns,
                const ChannelBlock& block) {
  if (epilogue.bias) {
    for (const auto& [channels, offset] : block.parts()) {
      add_widened(sums + offset, epilogue.bias.at(0, channels.begin), epilogue.bias.dtype(),
                  channels.size());
    }
  }
  const ActivationOptions& activation = epilogue.activation;
  if (activation.activation != Activation::kIdentity || activation.gate != Gate::kNone) {
    activate_run(sums, sums, sums + block.parts().back().offset, columns.size(), activation);
  }
  if (epilogue.residual) {
    add_widened(sums, epilogue.residual.at(row, columns.begin), epilogue.residual.dtype(),
                columns.size(), epilogue.residual_scale);
  }
  narrow(epilogue.out.at(row, columns.begin), epilogue.out.dtype(), sums, columns.size());
}

}  // namespace

int64_t rows_per_round(int64_t rows) { return ceil_div(rows, ceil_div(rows, kRowsPerRound)); }

void run_gemm(const GemmOperands& operands, const Epilogue& epilogue, const Blocking& blocking,
              Workspace& workspace) {
  const int64_t stride = blocking.slots * kPanelWidth;
  const PerWorker<float> sums = workspace.take_each<float>(
      blocking.workers, round_up(blocking.row_block, kRowPadding) * stride);
  for (int64_t first = 0; first < epilogue.out.count(); first += blocking.shape.rows) {
    const int64_t count = std::min(blocking.shape.rows, epilogue.out.count() - first);
    const int copiers =
        std::min(blocking.workers, workers_for(count * blocking.shape.depth, kCopiesPerWorker));
    parallel_ranges(count, copiers, [&](Range rows, int worker) {
      for (int64_t row = rows.begin; row < rows.end; ++row)
        operands.copy_row(row, first + row, worker);
    });
    parallel_for(blocking.tasks(), blocking.workers, Schedule::kAffine,
                 [&](int64_t task, int worker) {
                   const Range rows = blocking.rows_of(task).within({0, count});
                   if (rows.empty()) return;
                   const Range columns = blocking.columns_of(task);
                   const ChannelBlock block(epilogue, columns);
                   const ChannelBlock next(
                       epilogue, blocking.columns_of(std::min(task + 1, blocking.tasks() - 1)));
                   operands.multiply({.rows = rows,
                                      .first_row = first,
                                      .panels = block.panels(),
                                      .next_panels = next.panels(),
                                      .sums = sums[worker],
                                      .sums_stride = stride,
                                      .worker = worker});
                   for (int64_t row = 0; row < rows.size(); ++row) {
                     finish_row(epilogue, sums[worker] + row * stride, first + rows.begin + row,
                                columns, block);
                   }
                 });
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
