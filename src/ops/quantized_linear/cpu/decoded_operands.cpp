// Many float rows: each block of weights is decoded once, into cache, for all of them.
#include "cpu/convert.h"
#include "ops/quantized_linear/cpu/operands.h"
#include "ops/quantized_linear/cpu/panel_decoder.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

const Multiplier& multiplier_for(DType x) {
  const Multiplier& pairs = select_multiplier(x, DType::kBFloat16);
  return pairs.left == DType::kBFloat16 ? pairs : select_multiplier(x, DType::kFloat32);
}

class DecodedOperands final : public GemmOperands {
 public:
  DecodedOperands(const QuantizedLinearParams& params, const WeightReader& reader,
                  Workspace& workspace)
      : params_(params),
        reader_(reader),
        multiplier_(multiplier_for(params.x.dtype())),
        blocking_({.rows = rows_per_round(params.x.count()),
                   .channels = params.weight.channels,
                   .depth = params.weight.depth,
                   .width = params.epilogue.width,
                   .source = PanelSource::kDecoded,
                   .depth_step = kUnitInputs,
                   .streaming_depth = kUnitInputs,
                   .panels = reader.panels_together()},
                  multiplier_),
        x_(params, blocking_.workers, workspace),
        decoder_(reader, multiplier_.right, blocking_.depth_block, blocking_.workers, kPanelSlots,
                 workspace),
        left_stride_(left_stride_for(multiplier_, params.weight.depth)),
        left_(workspace.take<std::byte>((blocking_.shape.rows + kRowPadding) * left_stride_)),
        panel_stride_(spread_stride(panel_bytes(multiplier_.right, blocking_.depth_block))),
        panels_(workspace.take_each<std::byte>(blocking_.workers,
                                               multiplier_.block_panels * panel_stride_)) {}

  [[nodiscard]] const Blocking& blocking() const { return blocking_; }

  void copy_row(int64_t row, int64_t source, int worker) const override {
    copy_left_row(left_ + row * left_stride_, multiplier_.left, x_.row(source, worker), source);
  }

  void multiply(const GemmBlock& block) const override {
    const MultiplierScope scope(multiplier_, block.rows.size());
    const BlockGroups groups(params_.weight, block);
    const int64_t depth = params_.weight.depth;
    for (int64_t input = 0; input == 0 || input < depth; input += blocking_.depth_block) {
      const Range inputs = {input, std::min(input + blocking_.depth_block, depth)};
      for (int64_t slot = 0; slot < std::ssize(block.panels); slot += multiplier_.block_panels) {
        multiply_panels(block, groups,
                        {slot, std::min(slot + multiplier_.block_panels, std::ssize(block.panels))},
                        inputs);
      }
    }
    scale_sums(params_, reader_, block, groups, true, 1.0F);
  }

 private:
  void copy_left_row(std::byte* target, DType operand, const std::byte* row, int64_t index) const {
    const int64_t depth = params_.weight.depth;
    const RowScales& scales = params_.x_scales;
    const int64_t step = scales.group_size > 0 ? scales.group_size : depth;
    if (size_of(params_.x.dtype()) > 1) {
      return copy_operand(target, operand, row, params_.x.dtype(), depth,
                          round_up(depth, kDepthPadding));
    }
    const auto widen_to = [&]<class T, class Source>(T* values, const Source* codes) {
      for (int64_t first = 0; first < depth; first += step) {
        const float scale = scales.group_size > 0 ? scales.at(index, first / step) : 1.0F;
        vectorize<kLanes>(std::min(step, depth - first), [&](int64_t i, auto lanes) {
          store(values + first + i, load(codes + first + i, lanes) * scale, lanes);
        });
      }
      std::fill(values + depth, values + round_up(depth, kDepthPadding), T{});
    };
    if (params_.x.dtype() == DType::kInt8) {
      widen_to(reinterpret_cast<float*>(target), reinterpret_cast<const std::int8_t*>(row));
    } else if (operand == DType::kFloat32) {
      widen_to(reinterpret_cast<float*>(target), reinterpret_cast<const Float8E4M3*>(row));
    } else {
      widen_to(reinterpret_cast<BFloat16*>(target), reinterpret_cast<const Float8E4M3*>(row));
    }
  }

  void multiply_panels(const GemmBlock& block, const BlockGroups& groups, Range slots,
                       Range inputs) const {
    const std::byte* panels[kPanelSlots];
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      std::byte* const target = panels_[block.worker] + (slot - slots.begin) * panel_stride_;
      panels[slot - slots.begin] = target;
      if (inputs.empty()) continue;
      decoder_.decode(
          target, {block.panels[slot], block.next_panel(slot), slot, block.worker, groups[slot]},
          inputs);
    }
    multiplier_.multiply(
        {.left = left_ + block.rows.begin * left_stride_ + inputs.begin * size_of(multiplier_.left),
         .left_stride = left_stride_,
         .rows = block.rows.size(),
         .panels = panels,
         .upcoming = panels,
         .panel_count = slots.size(),
         .depth = round_up(inputs.size(), line_depth(multiplier_.right)),
         .sums = block.sums + slots.begin * kPanelWidth,
         .sums_stride = kSumsStride,
         .accumulate = inputs.begin > 0});
  }

  const QuantizedLinearParams& params_;
  const WeightReader& reader_;
  const Multiplier& multiplier_;
  Blocking blocking_;
  OrderedRows x_;
  PanelDecoder decoder_;
  int64_t left_stride_;
  std::byte* left_;
  int64_t panel_stride_;
  PerWorker<std::byte> panels_;
};

}  // namespace

void multiply_decoded(const QuantizedLinearParams& params, const WeightReader& reader) {
  Workspace workspace;
  const DecodedOperands operands(params, reader, workspace);
  run_gemm(operands, params.epilogue, operands.blocking(), workspace);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
