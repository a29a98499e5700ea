// Linear layers on float weights.
#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "ops/linear/cpu/gemm.h"
#include "ops/linear/cpu/weight_matrix.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kStreamLookahead = 1024;  // Bytes.

class DenseOperands final : public GemmOperands {
 public:
  DenseOperands(const LinearParams& params, Workspace& workspace)
      : x_(params.x),
        weight_(params.weight, params.layout),
        multiplier_(select_multiplier(x_.dtype(), weight_.dtype())),
        blocking_(
            {.rows = rows_per_round(x_.count()),
             .channels = weight_.channels(),
             .depth = weight_.depth(),
             .width = params.epilogue.width,
             .source = weight_.is_packed(0) ? PanelSource::kInPlace : PanelSource::kTransposed},
            multiplier_),
        left_stride_(left_stride_for(multiplier_, weight_.depth())),
        left_(workspace.take<std::byte>((blocking_.shape.rows + kRowPadding) * left_stride_)),
        scratch_panels_(workspace.take_each<std::byte>(
            blocking_.workers,
            scratch_panel_count() * panel_bytes(weight_.dtype(), blocking_.depth_block))) {}

  [[nodiscard]] const Blocking& blocking() const { return blocking_; }

  void copy_row(int64_t row, int64_t source, int /*worker*/) const override {
    const int64_t depth = weight_.depth();
    copy_operand(left_ + row * left_stride_, multiplier_.left, x_.row(source), x_.dtype(), depth,
                 round_up(depth, kDepthPadding));
  }

  void multiply(const GemmBlock& block) const override {
    const MultiplierScope scope(multiplier_, block.rows.size());
    const std::byte* panels[kPanelSlots];
    const std::byte* upcoming[kPanelSlots];
    const int64_t depth = weight_.depth();
    for (int64_t step = 0; step == 0 || step < depth; step += blocking_.depth_block) {
      const Range steps = {step, std::min(step + blocking_.depth_block, depth)};
      std::byte* scratch = scratch_panels_[block.worker];
      for (std::size_t slot = 0; slot < block.panels.size(); ++slot) {
        const int64_t panel = block.panels[slot];
        panels[slot] = weight_.panel(panel, steps, scratch);
        if (!weight_.is_packed(panel)) {
          upcoming[slot] = scratch;
          scratch += panel_bytes(weight_.dtype(), blocking_.depth_block);
        } else if (blocking_.streaming) {
          upcoming[slot] = panels[slot] + kStreamLookahead;
        } else if (steps.end < depth) {
          upcoming[slot] = weight_.packed_panel(panel, steps.end);
        } else {
          upcoming[slot] = weight_.packed_panel(block.next_panel(slot));
        }
      }
      multiplier_.multiply(
          {.left = left_ + block.rows.begin * left_stride_ + step * size_of(multiplier_.left),
           .left_stride = left_stride_,
           .rows = block.rows.size(),
           .panels = panels,
           .upcoming = upcoming,
           .panel_count = std::ssize(block.panels),
           .depth = round_up(steps.size(), line_depth(weight_.dtype())),
           .sums = block.sums,
           .sums_stride = block.sums_stride,
           .accumulate = step > 0});
    }
  }

 private:
  // A packed matrix has one row-major panel at most, though gates and ups may both reach it.
  [[nodiscard]] int64_t scratch_panel_count() const {
    if (!weight_.is_packed(0)) return blocking_.slots;
    return weight_.is_packed(weight_.panel_count() - 1) ? 0 : 2;
  }

  const Rows& x_;
  WeightMatrix weight_;
  const Multiplier& multiplier_;
  Blocking blocking_;
  int64_t left_stride_;
  std::byte* left_;
  PerWorker<std::byte> scratch_panels_;
};

}  // namespace

template <>
void run(const LinearParams& params) {
  Workspace workspace;
  const DenseOperands operands(params, workspace);
  run_gemm(operands, params.epilogue, operands.blocking(), workspace);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
