// An int8 x, or not many float rows: the multiplier takes the codes themselves.
#include "cpu/convert.h"
#include "cpu/simd/quads.h"
#include "ops/quantized_linear/cpu/code_rows.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kPanelsAtOnce = 8;

bool reads_in_place(const CodePlan& plan) { return plan.in_place && plan.widener == nullptr; }

class CodeOperands final : public GemmOperands {
 public:
  CodeOperands(const QuantizedLinearParams& params, const WeightReader& reader,
               const CodePlan& plan, const GemmSite& site)
      : params_(params),
        reader_(reader),
        plan_(plan),
        multiplier_(*plan.multiplier),
        rows_each_(CodeRows::rows_each(params, multiplier_.left)),
        walk_(params, reader_, multiplier_, reads_in_place(plan),
              reads_in_place(plan) ? kPanelsAtOnce : kPanelsAtOnce / 2, site),
        x_(params, blocking().workers, site.scratch()),
        left_(params, multiplier_, blocking().shape.rows, plan_.span, reader.shared_zero(),
              site.scratch()),
        panel_stride_(spread_stride(panel_bytes(DType::kUInt8, blocking().depth_block))),
        panels_(
            site.scratch().take_each<std::byte>(blocking().workers, kPanelsAtOnce * panel_stride_)),
        widened_(site.scratch().take_each<std::byte>(
            blocking().workers, plan.widener == nullptr ? 0 : kPanelsAtOnce * panel_stride_)),
        spans_stride_(ceil_div(blocking().depth_block, plan_.span)),
        spans_(site.scratch().take_each<SpanWeights>(blocking().workers,
                                                     kPanelsAtOnce * spans_stride_)) {}

  [[nodiscard]] const Blocking& blocking() const override { return walk_.blocking(); }

  void copy_row(int64_t row, int64_t source, int worker) const override {
    left_.copy(row, x_.row(source, worker), source);
  }

  void multiply(const GemmBlock& block) const override {
    const MultiplierScope scope(multiplier_, block.rows.size() * rows_each_);
    const OpenPanel* const panels =
        walk_.run(block, [&](const OpenPanel* open, Range slots, Range inputs) {
          multiply_panels(block, open, slots, inputs);
        });
    if (rows_each_ > 1) add_digits(block);
    if (plan_.is_exact) convert_sums(block);
    scale_sums(params_, block, panels, plan_.is_exact, multiplier_.gain);
  }

 private:
  void multiply_panels(const GemmBlock& block, const OpenPanel* open, Range slots,
                       Range inputs) const {
    const WeightView& weight = params_.weight;
    const std::byte* panels[kPanelsAtOnce];
    const std::byte* upcoming[kPanelsAtOnce];
    int64_t upcoming_bytes = 0;
    for (int64_t i = 0; i < slots.size() && !inputs.empty(); ++i) {
      const OpenPanel& panel = open[slots.begin + i];
      std::byte* const scratch = panels_[block.worker] + i * panel_stride_;
      SpanWeights* const spans = spans_[block.worker] + i * spans_stride_;
      const Unpacked unpacked =
          plan_.in_place
              ? reader_.packed_panel(panel, inputs, scratch)
              : reader_.unpack(panel, inputs, block.rows.size() * rows_each_, scratch, spans);
      panels[i] = unpacked.panel;
      if (plan_.widener != nullptr) {
        std::byte* const target = widened_[block.worker] + 2 * i * panel_stride_;
        plan_.widener(target, unpacked.panel, round_up(inputs.size(), line_depth(plan_.quads)));
        panels[i] = target;
      }
      upcoming[i] = unpacked.upcoming;
      upcoming_bytes = unpacked.upcoming_bytes;
      if (!plan_.is_exact && !is_ggml(weight.code)) {
        panel.groups.load_spans(spans, inputs, plan_.span, reader_.group_size());
      }
    }
    const int64_t line =
        plan_.widener != nullptr ? line_depth(DType::kBFloat16) : line_depth(plan_.quads);
    const int64_t lines = ceil_div(inputs.size(), line);
    const Spans spans = {.depth = plan_.span,
                         .weights = spans_[block.worker],
                         .weights_stride = spans_stride_,
                         .rows = left_.spans_at(block.rows.begin, inputs.begin),
                         .rows_stride = left_.spans_stride(),
                         .has_zeros = static_cast<bool>(weight.zeros),
                         .has_offsets = reader_.has_offsets(),
                         .has_row_scales = left_.has_scales()};
    const Product product = {
        .left = left_.at(block.rows.begin, inputs.begin),
        .left_stride = left_.stride(),
        .rows = block.rows.size() * rows_each_,
        .panels = panels,
        .upcoming = upcoming,
        .panel_count = slots.size(),
        .depth = lines * line,
        .sums = block.sums + slots.begin * kPanelWidth,
        .sums_stride = block.sums_stride,
        .accumulate = inputs.begin > 0,
        .spans = plan_.is_exact ? nullptr : &spans,
        .upcoming_line = ceil_div(upcoming_bytes, std::max<int64_t>(lines, 1))};
    const bool streams = blocking().streaming && reads_in_place(plan_);
    streams ? multiply_streams(multiplier_, product, line) : multiplier_.multiply(product);
  }

  static void add_digits(const GemmBlock& block) {
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const auto digit = [&](int index) { return block.row_sums(CodeRows::kDigits * row + index); };
      for (int64_t i = 0; i < block.width(); i += kLanes) {
        store(block.row_sums(row) + i,
              load(digit(0) + i) + load(digit(1) + i) + load(digit(2) + i));
      }
    }
  }

  /// Takes both zeros off the i32 sums, and makes floats of them.
  void convert_sums(const GemmBlock& block) const {
    using F64 = double __attribute__((vector_size(2 * sizeof(F32))));
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const unsigned start =
          params_.weight.depth == 0 ? 0 : left_.spans_at(block.rows.begin + row, 0)->start;
      if (params_.weight_sums.dtype() == DType::kInt32) {
        // With a zero point outside int8's range, the difference may not fit an i32.
        const auto zero = static_cast<double>(x_zero(params_, block.x_rows[row]));
        for_each_correction(params_, block, row, [&](float* sums, I32 weight_sums) {
          const F64 exact = __builtin_convertvector(I32(load_quads(sums) + start), F64) -
                            zero * __builtin_convertvector(weight_sums, F64);
          store(sums, __builtin_convertvector(exact, F32));
        });
        continue;
      }
      float* const sums = block.row_sums(row);
      for (int64_t i = 0; i < block.width(); i += kLanes) {
        store(sums + i, QuadLanes::to_float(load_quads(sums + i) + start));
      }
    }
  }

  const QuantizedLinearParams& params_;
  WeightReader reader_;
  CodePlan plan_;
  const Multiplier& multiplier_;
  int64_t rows_each_;
  PanelWalk walk_;
  OrderedRows x_;
  CodeRows left_;
  int64_t panel_stride_;
  PerWorker<std::byte> panels_;
  PerWorker<std::byte> widened_;
  int64_t spans_stride_;
  PerWorker<SpanWeights> spans_;
};

}  // namespace

const GemmOperands& code_operands(const QuantizedLinearParams& params, const WeightReader& reader,
                                  const CodePlan& plan, GemmSite& site) {
  return site.make<CodeOperands>(params, reader, plan);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
