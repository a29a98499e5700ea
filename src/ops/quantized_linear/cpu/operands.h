// The two ways to multiply by a quantised matrix, and what they share.
#pragma once

#include "cpu/simd/simd.h"
#include "ops/linear/cpu/gemm.h"
#include "ops/quantized_linear/cpu/weight_reader.h"
#include "ops/quantized_linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// How codes are multiplied as they are, with scales applied to the sums of each span.
struct CodePlan {
  const Multiplier* multiplier;
  Quads quads;
  bool in_place;        ///< Whether those are a packed matrix's own.
  QuadWidener widener;  ///< If set, the multiplier takes the codes as bf16.
  bool is_exact;        ///< One i32 sum covers all inputs.
  int64_t span;
};

/// The better of the two for the site's rows. They keep a reference to `params`.
const GemmOperands& quantized_operands(const QuantizedLinearParams& params, GemmSite& site);

const GemmOperands& code_operands(const QuantizedLinearParams& params, const WeightReader& reader,
                                  const CodePlan& plan, GemmSite& site);

/// Decodes panels into floats, for the float multipliers.
const GemmOperands& decoded_operands(const QuantizedLinearParams& params,
                                     const WeightReader& reader, GemmSite& site);

/// The rows of x, with their columns in the order of the stored inputs.
class OrderedRows {
 public:
  OrderedRows(const QuantizedLinearParams& params, int workers, Scratch& scratch);

  /// Valid until the worker's next call.
  [[nodiscard]] const std::byte* row(int64_t index, int worker) const;

 private:
  const QuantizedLinearParams& params_;
  PerWorker<std::byte> scratch_;
};

/// Takes a block's panels through all inputs, a few panels and a block of inputs at a time.
class PanelWalk {
 public:
  /// `in_place` says that the multiplier reads the matrix's own panels.
  PanelWalk(const QuantizedLinearParams& params, const WeightReader& reader,
            const Multiplier& multiplier, bool in_place, int64_t panels_at_once,
            const GemmSite& site);

  [[nodiscard]] const Blocking& blocking() const { return blocking_; }

  /// Calls `visit(panels, slots, inputs)`, at least once for each slot. Returns the panels.
  template <class Visit>
  const OpenPanel* run(const GemmBlock& block, const Visit& visit) const {
    const OpenPanel* const panels = open(block);
    const int64_t count = std::ssize(block.panels);
    const int64_t together = one_by_one_ ? 1 : count;
    const int64_t depth = reader_.view().depth;
    for (int64_t first = 0; first < count; first += together) {
      for (int64_t input = 0; input == 0 || input < depth; input += blocking_.depth_block) {
        for (int64_t slot = first; slot < first + together; slot += at_once_) {
          visit(panels, Range{slot, std::min(slot + at_once_, first + together)},
                Range{input, std::min(input + blocking_.depth_block, depth)});
        }
      }
    }
    return panels;
  }

 private:
  [[nodiscard]] const OpenPanel* open(const GemmBlock& block) const;

  const WeightReader& reader_;
  Blocking blocking_;
  int64_t at_once_;
  bool one_by_one_;
  PerWorker<OpenPanel> panels_;
};

/// What multiplies all sums of a row: `product_scale`, and x's scale unless that has groups.
inline float row_factor(const QuantizedLinearParams& params, int64_t row) {
  return params.product_scale * (params.x_scales.group_size == 0 ? params.x_scales.at(row) : 1.0F);
}

/// Calls `visit(sums, weight_sums)` for each vector of a row of the block.
template <class Visit>
void for_each_correction(const QuantizedLinearParams& params, const GemmBlock& block, int64_t row,
                         const Visit& visit) {
  for (std::size_t slot = 0; slot < block.panels.size(); ++slot) {
    const int64_t first = block.panels[slot] * kPanelWidth;
    vectorize<kLanes>(std::min(kPanelWidth, params.weight.channels - first),
                      [&](int64_t i, auto lanes) {
                        visit(block.row_sums(row) + slot * kPanelWidth + i,
                              load_words(params.weight_sums.row(first + i), lanes));
                      });
  }
}

inline int64_t x_zero(const QuantizedLinearParams& params, int64_t row) {
  return params.x_zeros ? params.x_zeros[row] : 1;
}

/// Multiplies a block's sums by `row_factor`, `gain` and the weight's global scale, and with
/// `by_channel` by each channel's scale. Then takes off f32 `weight_sums`.
void scale_sums(const QuantizedLinearParams& params, const GemmBlock& block,
                const OpenPanel* panels, bool by_channel, float gain);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
