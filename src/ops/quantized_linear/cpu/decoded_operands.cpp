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
                  const GemmSite& site)
      : params_(params),
        reader_(reader),
        multiplier_(multiplier_for(params.x.dtype())),
        walk_(params, reader_, multiplier_, false, multiplier_.block_panels, site),
        x_(params, blocking().workers, site.scratch()),
        decoder_(reader_, multiplier_.right, blocking().depth_block, blocking().workers,
                 blocking().slots, site.scratch()),
        left_stride_(left_stride_for(multiplier_, params.weight.depth)),
        left_(site.scratch().take<std::byte>((blocking().shape.rows + kRowPadding) * left_stride_)),
        panel_stride_(spread_stride(panel_bytes(multiplier_.right, blocking().depth_block))),
        panels_(site.scratch().take_each<std::byte>(blocking().workers,
                                                    multiplier_.block_panels * panel_stride_)) {}

  [[nodiscard]] const Blocking& blocking() const override { return walk_.blocking(); }

  void copy_row(int64_t row, int64_t source, int worker) const override {
    copy_left_row(left_ + row * left_stride_, multiplier_.left, x_.row(source, worker), source);
  }

  void multiply(const GemmBlock& block) const override {
    const MultiplierScope scope(multiplier_, block.rows.size());
    const OpenPanel* const panels =
        walk_.run(block, [&](const OpenPanel* open, Range slots, Range inputs) {
          multiply_panels(block, open, slots, inputs);
        });
    scale_sums(params_, block, panels, reader_.scales_after_sum(), 1.0F);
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

  void multiply_panels(const GemmBlock& block, const OpenPanel* open, Range slots,
                       Range inputs) const {
    const std::byte* panels[kPanelSlots];
    const std::byte* upcoming[kPanelSlots];
    int64_t upcoming_bytes = 0;
    for (int64_t i = 0; i < slots.size() && !inputs.empty(); ++i) {
      const Unpacked decoded =
          decoder_.decode(panels_[block.worker] + i * panel_stride_, open[slots.begin + i], inputs,
                          2 * block.rows.size(), slots.begin + i, block.worker);
      panels[i] = decoded.panel;
      upcoming[i] = decoded.upcoming;
      upcoming_bytes = decoded.upcoming_bytes;
    }
    multiplier_.multiply(
        {.left = left_ + block.rows.begin * left_stride_ + inputs.begin * size_of(multiplier_.left),
         .left_stride = left_stride_,
         .rows = block.rows.size(),
         .panels = panels,
         .upcoming = upcoming,
         .panel_count = slots.size(),
         .depth = round_up(inputs.size(), line_depth(multiplier_.right)),
         .sums = block.sums + slots.begin * kPanelWidth,
         .sums_stride = block.sums_stride,
         .accumulate = inputs.begin > 0,
         .upcoming_line = ceil_div(
             upcoming_bytes, std::max<int64_t>(inputs.size() / line_depth(multiplier_.right), 1))});
  }

  const QuantizedLinearParams& params_;
  WeightReader reader_;
  const Multiplier& multiplier_;
  PanelWalk walk_;
  OrderedRows x_;
  PanelDecoder decoder_;
  int64_t left_stride_;
  std::byte* left_;
  int64_t panel_stride_;
  PerWorker<std::byte> panels_;
};

}  // namespace

const GemmOperands& decoded_operands(const QuantizedLinearParams& params,
                                     const WeightReader& reader, GemmSite& site) {
  return site.make<DecodedOperands>(params, reader);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
