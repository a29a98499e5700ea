// Linear layers on float weights.
#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "ops/linear/cpu/dense_operands.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kSmallMatrix = 1 << 20;
constexpr int64_t kCopiedDepth = 256;  // What is copied for a few rows should stay in L1.
constexpr int64_t kColumnPanels = 16;  // Columns are read in runs of several cache lines.

constexpr int64_t kTaskWeights = 4096;  // With fewer, starting a task costs more than running it.

PanelSource source_of(const WeightMatrix& weight) {
  if (weight.is_packed(0)) return PanelSource::kInPlace;
  if (is_in_strips(weight.format())) return PanelSource::kDecoded;
  // The hardware prefetches long rows well, but a small matrix is over before it has caught on.
  const bool is_small = weight.channels() * weight.depth() <= kSmallMatrix;
  return is_small ? PanelSource::kDecoded : PanelSource::kTransposed;
}

/// Whether neighbouring panels lie side by side in memory, and not one after the other.
bool runs_across(const WeightMatrix& weight) {
  return weight.is_in_columns() || weight.format() == kRowStrips;
}

int64_t panels_for(const WeightMatrix& weight) {
  const int64_t enough =
      kTaskWeights / kPanelWidth / std::max<int64_t>(weight.depth(), kPanelWidth);
  return std::max<int64_t>(std::bit_floor<std::uint64_t>(enough),
                           runs_across(weight) ? kColumnPanels : 0);
}

int64_t streaming_depth_for(const WeightMatrix& weight) {
  if (weight.is_packed(0)) return 0;
  return runs_across(weight) ? kDepthPadding : kCopiedDepth;
}

class DenseOperands final : public GemmOperands {
 public:
  DenseOperands(const Rows& x, const WeightMatrix& weight, int64_t width, float scale,
                const GemmSite& site)
      : x_(x),
        weight_(weight),
        scale_(scale),
        multiplier_(select_multiplier(x_.dtype(), weight_.dtype())),
        blocking_({.rows = site.rows(),
                   .is_alone = site.is_alone(),
                   .channels = weight_.channels(),
                   .depth = weight_.depth(),
                   .width = width,
                   .source = source_of(weight_),
                   .streaming_depth = streaming_depth_for(weight_),
                   .panels = panels_for(weight_)},
                  multiplier_),
        left_stride_(left_stride_for(multiplier_, weight_.depth())),
        left_(site.scratch().take<std::byte>((blocking_.shape.rows + kRowPadding) * left_stride_)),
        scratch_panels_(site.scratch().take_each<std::byte>(
            blocking_.workers,
            scratch_panel_count() * panel_bytes(weight_.dtype(), blocking_.depth_block))) {}

  [[nodiscard]] const Blocking& blocking() const override { return blocking_; }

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
      fetch(block, steps, panels, upcoming);
      const Product product = {
          .left = left_ + block.rows.begin * left_stride_ + step * size_of(multiplier_.left),
          .left_stride = left_stride_,
          .rows = block.rows.size(),
          .panels = panels,
          .upcoming = upcoming,
          .panel_count = std::ssize(block.panels),
          .depth = round_up(steps.size(), line_depth(weight_.dtype())),
          .sums = block.sums,
          .sums_stride = block.sums_stride,
          .accumulate = step > 0};
      if (blocking_.streaming && weight_.is_packed(0)) {
        multiply_streams(multiplier_, product, line_depth(weight_.dtype()));
      } else {
        multiplier_.multiply(product);
      }
    }
    for (int64_t row = 0; row < block.rows.size() && scale_ != 1.0F; ++row) {
      scale(block.row_sums(row), block.width(), scale_);
    }
  }

 private:
  /// Finds or makes `steps` of each panel, and says what to prefetch while it is multiplied.
  void fetch(const GemmBlock& block, Range steps, const std::byte** panels,
             const std::byte** upcoming) const {
    const bool goes_on = steps.end < weight_.depth();
    std::byte* scratch = scratch_panels_[block.worker];
    if (weight_.is_in_columns()) copy_columns(block, steps, scratch);
    for (std::size_t slot = 0; slot < block.panels.size(); ++slot) {
      const int64_t panel = block.panels[slot];
      if (weight_.is_packed(panel)) {
        panels[slot] = weight_.packed_panel(panel, steps.begin);
        upcoming[slot] = goes_on ? weight_.packed_panel(panel, steps.end) : next_of(block, slot);
        continue;
      }
      if (!weight_.is_in_columns())
        weight_.panel(panel, steps, scratch, ahead_of(block, slot, steps));
      panels[slot] = upcoming[slot] = scratch;
      scratch += panel_bytes(weight_.dtype(), blocking_.depth_block);
    }
  }

  [[nodiscard]] const std::byte* next_of(const GemmBlock& block, std::size_t slot) const {
    return weight_.corner(block.next_panel(slot), 0) + block.next_offset;
  }

  /// The bytes from `steps` of a slot to what it will copy next, or 0 if it should not prefetch.
  [[nodiscard]] int64_t ahead_of(const GemmBlock& block, std::size_t slot, Range steps) const {
    if (blocking_.shape.source != PanelSource::kDecoded) return 0;
    const int64_t panel = block.panels[slot];
    const bool goes_on = steps.end < weight_.depth();
    return (goes_on ? weight_.corner(panel, steps.end) : next_of(block, slot)) -
           weight_.corner(panel, steps.begin);
  }

  void copy_columns(const GemmBlock& block, Range steps, std::byte* scratch) const {
    const int64_t stride = panel_bytes(weight_.dtype(), blocking_.depth_block);
    for (int64_t slot = 0; slot < std::ssize(block.panels);) {
      const Range panels = block.neighbours_from(slot);
      weight_.copy_columns(panels, steps, scratch + slot * stride, stride,
                           ahead_of(block, slot, steps));
      slot += panels.size();
    }
  }

  // A packed matrix has one row-major panel at most, though gates and ups may both reach it.
  [[nodiscard]] int64_t scratch_panel_count() const {
    if (!weight_.is_packed(0)) return blocking_.slots;
    return weight_.is_packed(weight_.panel_count() - 1) ? 0 : 2;
  }

  const Rows& x_;
  WeightMatrix weight_;
  float scale_;
  const Multiplier& multiplier_;
  Blocking blocking_;
  int64_t left_stride_;
  std::byte* left_;
  PerWorker<std::byte> scratch_panels_;
};

}  // namespace

const GemmOperands& dense_operands(const Rows& x, const WeightMatrix& weight, int64_t width,
                                   float scale, GemmSite& site) {
  return site.make<DenseOperands>(x, weight, width, scale);
}

template <>
void run(const LinearParams& params) {
  Workspace workspace;
  GemmSite site(params.x.count(), workspace);
  const WeightMatrix weight(params.weight, params.layout);
  run_gemm(dense_operands(params.x, weight, params.epilogue.width, 1.0F, site), params.epilogue,
           workspace);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
