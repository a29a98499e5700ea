// An int8 x, or a few float rows: the multiplier takes the codes themselves.
#include "cpu/convert.h"
#include "cpu/simd/quads.h"
#include "ops/quantized_linear/cpu/code_rows.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

/// Up to this many rows, taking nibbles apart on each pass costs less than doing so once.
constexpr int64_t kNibbleRows = 18;
constexpr int64_t kPackedStreamDepth = 1024;
constexpr int64_t kPanelsAtOnce = 8;

class CodeOperands final : public GemmOperands {
 public:
  CodeOperands(const QuantizedLinearParams& params, const WeightReader& reader,
               Workspace& workspace)
      : params_(params),
        reader_(reader),
        rows_each_(CodeRows::rows_each(params)),
        is_exact_(params.x.dtype() == DType::kInt8 && params.x_scales.group_size == 0 &&
                  reader.scales_after_sum() && !params.weight.zeros),
        span_(is_exact_ ? round_up(params.weight.depth + 1, kUnitInputs) : span_of(params, reader)),
        in_place_(reader.is_packed() && (reader.packed_quads() == reader.quads() ||
                                         params.x.count() * rows_each_ <= kNibbleRows)),
        quads_(in_place_ ? reader.packed_quads() : reader.quads()),
        multiplier_(
            select_multiplier(params.x.dtype(), quads_, params.x.count() * rows_each_, span_)),
        blocking_({.rows = rows_per_round(params.x.count()),
                   .channels = params.weight.channels,
                   .depth = params.weight.depth,
                   .width = params.epilogue.width,
                   .source = in_place_ ? PanelSource::kInPlace : PanelSource::kDecoded,
                   .depth_step = kUnitInputs,
                   .streaming_depth = in_place_ ? kPackedStreamDepth : kUnitInputs,
                   .panels = reader.panels_together()},
                  multiplier_),
        x_(params, blocking_.workers, workspace),
        left_(params, multiplier_, blocking_.shape.rows, span_, reader.shared_zero(), workspace),
        panel_stride_(spread_stride(panel_bytes(DType::kUInt8, blocking_.depth_block))),
        panels_(workspace.take_each<std::byte>(blocking_.workers, kPanelsAtOnce * panel_stride_)),
        spans_stride_(ceil_div(blocking_.depth_block, span_)),
        spans_(workspace.take_each<SpanWeights>(blocking_.workers, kPanelsAtOnce * spans_stride_)) {
  }

  [[nodiscard]] const Blocking& blocking() const { return blocking_; }

  void copy_row(int64_t row, int64_t source, int worker) const override {
    left_.copy(row, x_.row(source, worker), source);
  }

  void multiply(const GemmBlock& block) const override {
    const MultiplierScope scope(multiplier_, block.rows.size() * rows_each_);
    const BlockGroups groups(params_.weight, block);
    const int64_t depth = params_.weight.depth;
    const int64_t step = in_place_ ? kPanelsAtOnce : kPanelsAtOnce / 2;
    for (int64_t input = 0; input == 0 || input < depth; input += blocking_.depth_block) {
      const Range inputs = {input, std::min(input + blocking_.depth_block, depth)};
      for (int64_t slot = 0; slot < std::ssize(block.panels); slot += step) {
        multiply_panels(block, groups, {slot, std::min(slot + step, std::ssize(block.panels))},
                        inputs);
      }
    }
    if (rows_each_ > 1) add_digits(block);
    if (is_exact_) convert_sums(block);
    scale_sums(params_, reader_, block, groups, is_exact_, multiplier_.gain);
    if (params_.weight_sums.dtype() == DType::kFloat32) subtract_weight_sums(block);
  }

 private:
  void multiply_panels(const GemmBlock& block, const BlockGroups& groups, Range slots,
                       Range inputs) const {
    const WeightView& weight = params_.weight;
    const std::byte* panels[kPanelsAtOnce];
    const std::byte* upcoming[kPanelsAtOnce];
    for (int64_t i = 0; i < slots.size() && !inputs.empty(); ++i) {
      const int64_t panel = block.panels[slots.begin + i];
      const int64_t next_panel = block.next_panel(slots.begin + i);
      std::byte* const scratch = panels_[block.worker] + i * panel_stride_;
      SpanWeights* const spans = spans_[block.worker] + i * spans_stride_;
      if (in_place_) {
        panels[i] = reader_.packed_panel(panel, inputs, scratch);
        upcoming[i] = blocking_.streaming ? panels[i] + kStreamLookahead
                                          : reader_.upcoming(panel, next_panel, inputs);
      } else {
        upcoming[i] = panels[i] =
            reader_.unpack({weight, panel, next_panel, inputs, scratch, spans});
      }
      if (!is_exact_ && !is_ggml(weight.code))
        groups[slots.begin + i].load_spans(spans, inputs, span_, reader_.group_size());
    }
    const Spans spans = {.depth = span_,
                         .weights = spans_[block.worker],
                         .weights_stride = spans_stride_,
                         .rows = left_.spans_at(block.rows.begin, inputs.begin),
                         .rows_stride = left_.spans_stride(),
                         .has_zeros = static_cast<bool>(weight.zeros),
                         .has_offsets = reader_.has_offsets(),
                         .has_row_scales = left_.has_scales()};
    multiplier_.multiply({.left = left_.at(block.rows.begin, inputs.begin),
                          .left_stride = left_.stride(),
                          .rows = block.rows.size() * rows_each_,
                          .panels = panels,
                          .upcoming = upcoming,
                          .panel_count = slots.size(),
                          .depth = round_up(inputs.size(), line_depth(quads_)),
                          .sums = block.sums + slots.begin * kPanelWidth,
                          .sums_stride = kSumsStride,
                          .accumulate = inputs.begin > 0,
                          .spans = is_exact_ ? nullptr : &spans});
  }

  static void add_digits(const GemmBlock& block) {
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const float* const digits = block.sums + CodeRows::kDigits * row * kSumsStride;
      for (int64_t i = 0; i < std::ssize(block.panels) * kPanelWidth; i += kLanes) {
        store(
            block.sums + row * kSumsStride + i,
            load(digits + i) + load(digits + kSumsStride + i) + load(digits + 2 * kSumsStride + i));
      }
    }
  }

  /// Calls `visit(sums, weight_sums)` for each vector of a row of the block.
  template <class Visit>
  void for_each_correction(const GemmBlock& block, int64_t row, const Visit& visit) const {
    for (std::size_t slot = 0; slot < block.panels.size(); ++slot) {
      const int64_t first = block.panels[slot] * kPanelWidth;
      vectorize<kLanes>(std::min(kPanelWidth, params_.weight.channels - first),
                        [&](int64_t i, auto lanes) {
                          visit(block.sums + row * kSumsStride + slot * kPanelWidth + i,
                                load_words(params_.weight_sums.row(first + i), lanes));
                        });
    }
  }

  [[nodiscard]] int64_t x_zero(const GemmBlock& block, int64_t row) const {
    return params_.x_zeros ? params_.x_zeros[block.first_row + block.rows.begin + row] : 1;
  }

  /// Takes both zeros off the i32 sums, and makes floats of them.
  void convert_sums(const GemmBlock& block) const {
    using F64 = double __attribute__((vector_size(2 * sizeof(F32))));
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const unsigned start =
          params_.weight.depth == 0 ? 0 : left_.spans_at(block.rows.begin + row, 0)->start;
      if (params_.weight_sums.dtype() == DType::kInt32) {
        // With a zero point outside int8's range, the difference may not fit an i32.
        const auto zero = static_cast<double>(x_zero(block, row));
        for_each_correction(block, row, [&](float* sums, I32 weight_sums) {
          const F64 exact = __builtin_convertvector(I32(load_quads(sums) + start), F64) -
                            zero * __builtin_convertvector(weight_sums, F64);
          store(sums, __builtin_convertvector(exact, F32));
        });
        continue;
      }
      float* const sums = block.sums + row * kSumsStride;
      for (int64_t i = 0; i < std::ssize(block.panels) * kPanelWidth; i += kLanes) {
        store(sums + i, QuadLanes::to_float(load_quads(sums + i) + start));
      }
    }
  }

  void subtract_weight_sums(const GemmBlock& block) const {
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const float factor = -static_cast<float>(x_zero(block, row)) *
                           row_factor(params_, block.first_row + block.rows.begin + row);
      for_each_correction(block, row, [&](float* sums, I32 weight_sums) {
        store(sums, fma(F32(weight_sums), splat(factor), load(sums)));
      });
    }
  }

  const QuantizedLinearParams& params_;
  const WeightReader& reader_;
  int64_t rows_each_;
  bool is_exact_;  // One i32 sum covers all inputs.
  int64_t span_;
  bool in_place_;
  Quads quads_;
  const Multiplier& multiplier_;
  Blocking blocking_;
  OrderedRows x_;
  CodeRows left_;
  int64_t panel_stride_;
  PerWorker<std::byte> panels_;
  int64_t spans_stride_;
  PerWorker<SpanWeights> spans_;
};

}  // namespace

void multiply_codes(const QuantizedLinearParams& params, const WeightReader& reader) {
  Workspace workspace;
  const CodeOperands operands(params, reader, workspace);
  run_gemm(operands, params.epilogue, operands.blocking(), workspace);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
