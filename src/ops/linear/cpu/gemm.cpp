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

void finish_row(const Epilogue& epilogue, float* sums, const GemmRows& rows, int64_t row,
                Range columns, const ChannelBlock& block) {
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
  if (rows.output_weights != nullptr) scale(sums, columns.size(), rows.output_weights[row]);
  std::byte* const out = epilogue.out.at(rows.out[row], columns.begin);
  if (epilogue.residual && epilogue.residual.dtype() == epilogue.out.dtype()) {
    return narrow_sum(out, epilogue.out.dtype(), sums,
                      epilogue.residual.at(rows.out[row], columns.begin), epilogue.residual_scale,
                      columns.size());
  }
  if (epilogue.residual) {
    add_widened(sums, epilogue.residual.at(rows.out[row], columns.begin), epilogue.residual.dtype(),
                columns.size(), epilogue.residual_scale);
  }
  narrow(out, epilogue.out.dtype(), sums, columns.size());
}

}  // namespace

GemmSite::GemmSite(int64_t rows, Workspace& workspace)
    : rows_(ceil_div(rows, ceil_div(rows, kRowsPerRound))),
      all_rows_(rows),
      is_alone_(false),
      scratch_(workspace) {}

int64_t sums_count(const Blocking& blocking) {
  return round_up(blocking.row_block, kRowPadding) * blocking.slots * kPanelWidth;
}

void run_task(const GemmOperands& operands, const Epilogue& epilogue, const GemmRows& rows,
              int64_t task, float* sums, int worker, int64_t next_offset) {
  const Blocking& blocking = operands.blocking();
  const Range own = blocking.rows_of(task).within({0, rows.count});
  if (own.empty()) return;
  const Range columns = blocking.columns_of(task);
  const ChannelBlock channels(epilogue, columns);
  const bool is_last = task + 1 == blocking.tasks();
  const int64_t after_last = next_offset == 0 ? task : 0;
  const ChannelBlock next(epilogue, blocking.columns_of(is_last ? after_last : task + 1));
  const GemmBlock block = {.rows = own,
                           .x_rows = rows.x.from(own.begin),
                           .panels = channels.panels(),
                           .next_panels = next.panels(),
                           .next_offset = is_last ? next_offset : 0,
                           .sums = sums,
                           .sums_stride = blocking.slots * kPanelWidth,
                           .worker = worker};
  operands.multiply(block);
  for (int64_t row = own.begin; row < own.end; ++row) {
    float* const row_sums = block.row_sums(row - own.begin);
    if (rows.input_weights != nullptr) scale(row_sums, block.width(), rows.input_weights[row]);
    finish_row(epilogue, row_sums, rows, row, columns, channels);
  }
}

void run_gemm(const GemmOperands& operands, const Epilogue& epilogue, Workspace& workspace) {
  const Blocking& blocking = operands.blocking();
  const PerWorker<float> sums = workspace.take_each<float>(blocking.workers, sums_count(blocking));
  for (int64_t first = 0; first < epilogue.out.count(); first += blocking.shape.rows) {
    const GemmRows rows =
        GemmRows{}.part({first, std::min(first + blocking.shape.rows, epilogue.out.count())});
    const int copiers = std::min(blocking.workers,
                                 workers_for(rows.count * blocking.shape.depth, kCopiesPerWorker));
    parallel_ranges(rows.count, copiers, [&](Range own, int worker) {
      for (int64_t row = own.begin; row < own.end; ++row)
        operands.copy_row(row, rows.x[row], worker);
    });
    parallel_for(blocking.tasks(), blocking.workers, Schedule::kAffine,
                 [&](int64_t task, int worker) {
                   run_task(operands, epilogue, rows, task, sums[worker], worker);
                 });
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
