// The GEMM driver. It copies x once into the multiplier's operand type; then each task sums its
// block into f32 scratch and runs the epilogue from there, while the sums are still in cache.
#include <span>

#include "core/workspace.h"
#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/activation/cpu/activate_run.h"
#include "ops/linear/cpu/blocking.h"
#include "ops/linear/cpu/weight_matrix.h"
#include "ops/linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kRowsPerRound = 1024;  // Bounds the copy of x.
constexpr int64_t kCopiesPerWorker = 32768;
constexpr int64_t kPanelSlots = Blocking::kMaxPanels + 1;
constexpr int64_t kSumsStride = kPanelSlots * kPanelWidth;
constexpr int64_t kStreamLookahead = 1024;  // Bytes.

/// The weight channels behind a block of result columns, and the panels that hold them.
class ChannelBlock {
 public:
  ChannelBlock(const LinearParams& params, Range columns) {
    const Gate gate = params.epilogue.activation.gate;
    const int64_t per_column = gate == Gate::kInterleaved ? 2 : 1;
    add({columns.begin * per_column, columns.end * per_column});
    if (gate == Gate::kHalves)
      add({columns.begin + params.epilogue.width, columns.end + params.epilogue.width});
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

class Gemm {
 public:
  Gemm(const LinearParams& params, int64_t rows_per_round, Workspace& workspace)
      : params_(params),
        weight_(params.weight, params.layout),
        multiplier_(select_multiplier(params.x.dtype(), weight_.dtype())),
        blocking_({.rows = rows_per_round,
                   .channels = weight_.channels(),
                   .depth = weight_.depth(),
                   .width = params.epilogue.width,
                   .packed = weight_.is_packed(0)},
                  multiplier_),
        left_stride_(left_stride_for(multiplier_, weight_.depth())),
        left_(workspace.take<std::byte>((rows_per_round + kRowPadding) * left_stride_)),
        sums_(workspace.take_each<float>(blocking_.workers,
                                         round_up(blocking_.row_block, kRowPadding) * kSumsStride)),
        scratch_panels_(workspace.take_each<std::byte>(
            blocking_.workers,
            scratch_panel_count() * panel_bytes(weight_.dtype(), blocking_.depth_block))) {}

  void run_round(Range rows) const {
    parallel_ranges(rows.size(), workers_for(rows.size() * weight_.depth(), kCopiesPerWorker),
                    [&](Range share, int /*worker*/) { copy_left(share, rows.begin); });
    parallel_for(blocking_.tasks(), blocking_.workers, Schedule::kAffine,
                 [&](int64_t task, int worker) { run_task(task, rows, worker); });
  }

 private:
  // A packed matrix has one row-major panel at most, though gates and ups may both reach it.
  [[nodiscard]] int64_t scratch_panel_count() const {
    if (!weight_.is_packed(0)) return kPanelSlots;
    return weight_.is_packed(weight_.panel_count() - 1) ? 0 : 2;
  }

  void copy_left(Range rows, int64_t first_row) const {
    const int64_t depth = weight_.depth();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      copy_operand(left_ + row * left_stride_, multiplier_.left, params_.x.row(first_row + row),
                   params_.x.dtype(), depth, round_up(depth, kDepthPadding));
    }
  }

  void run_task(int64_t task, Range round, int worker) const {
    const Range rows = blocking_.rows_of(task).within({0, round.size()});
    if (rows.empty()) return;
    const Range columns = blocking_.columns_of(task);
    const ChannelBlock block(params_, columns);
    sum_block(task, rows, block, worker);
    for (int64_t row = 0; row < rows.size(); ++row) {
      finish_row(sums_[worker] + row * kSumsStride, round.begin + rows.begin + row, columns, block);
    }
  }

  void sum_block(int64_t task, Range rows, const ChannelBlock& block, int worker) const {
    const MultiplierScope scope(multiplier_, rows.size());
    const ChannelBlock next(params_,
                            blocking_.columns_of(std::min(task + 1, blocking_.tasks() - 1)));
    const std::byte* panels[kPanelSlots];
    const std::byte* upcoming[kPanelSlots];
    const int64_t depth = weight_.depth();
    for (int64_t step = 0; step == 0 || step < depth; step += blocking_.depth_block) {
      const Range steps = {step, std::min(step + blocking_.depth_block, depth)};
      std::byte* scratch = scratch_panels_[worker];
      for (std::size_t slot = 0; slot < block.panels().size(); ++slot) {
        const int64_t panel = block.panels()[slot];
        panels[slot] = weight_.panel(panel, steps, scratch);
        if (!weight_.is_packed(panel)) {
          upcoming[slot] = scratch;
          scratch += panel_bytes(weight_.dtype(), blocking_.depth_block);
        } else if (blocking_.streaming) {
          upcoming[slot] = panels[slot] + kStreamLookahead;
        } else if (steps.end < depth) {
          upcoming[slot] = weight_.packed_panel(panel, steps.end);
        } else {
          upcoming[slot] = weight_.packed_panel(next.panels()[slot % next.panels().size()]);
        }
      }
      multiplier_.multiply(
          {.left = left_ + rows.begin * left_stride_ + step * size_of(multiplier_.left),
           .left_stride = left_stride_,
           .rows = rows.size(),
           .panels = panels,
           .upcoming = upcoming,
           .panel_count = std::ssize(block.panels()),
           .depth = round_up(steps.size(), line_depth(weight_.dtype())),
           .sums = sums_[worker],
           .sums_stride = kSumsStride,
           .accumulate = step > 0});
    }
  }

  void finish_row(float* sums, int64_t row, Range columns, const ChannelBlock& block) const {
    if (params_.epilogue.bias) {
      for (const auto& [channels, offset] : block.parts()) {
        add_widened(sums + offset, params_.epilogue.bias.at(0, channels.begin),
                    params_.epilogue.bias.dtype(), channels.size());
      }
    }
    const ActivationOptions& activation = params_.epilogue.activation;
    if (activation.activation != Activation::kIdentity || activation.gate != Gate::kNone) {
      activate_run(sums, sums, sums + block.parts().back().offset, columns.size(), activation);
    }
    if (params_.epilogue.residual) {
      add_widened(sums, params_.epilogue.residual.at(row, columns.begin),
                  params_.epilogue.residual.dtype(), columns.size());
    }
    narrow(params_.epilogue.out.at(row, columns.begin), params_.epilogue.out.dtype(), sums,
           columns.size());
  }

  const LinearParams& params_;
  WeightMatrix weight_;
  const Multiplier& multiplier_;
  Blocking blocking_;
  int64_t left_stride_;
  std::byte* left_;
  PerWorker<float> sums_;
  PerWorker<std::byte> scratch_panels_;
};

}  // namespace

template <>
void run(const LinearParams& params) {
  const int64_t rows = params.x.count();
  const int64_t rows_per_round = ceil_div(rows, ceil_div(rows, kRowsPerRound));
  Workspace workspace;
  const Gemm gemm(params, rows_per_round, workspace);
  for (int64_t row = 0; row < rows; row += rows_per_round) {
    gemm.run_round({row, std::min(row + rows_per_round, rows)});
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
