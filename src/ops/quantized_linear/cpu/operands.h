// The two ways to multiply by a quantised matrix, and what they share.
#pragma once

#include "ops/linear/cpu/gemm.h"
#include "ops/quantized_linear/cpu/weight_reader.h"
#include "ops/quantized_linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// The most inputs, a power of two, over which no scale of the weight or of x changes. 0 if that is
/// too few to scale their sum in place of each weight.
int64_t span_of(const QuantizedLinearParams& params, const WeightReader& reader);

/// Multiplies codes, and scales the sums of each span.
void multiply_codes(const QuantizedLinearParams& params, const WeightReader& reader);

/// Decodes panels into floats, for the float multipliers.
void multiply_decoded(const QuantizedLinearParams& params, const WeightReader& reader);

/// The rows of x, with their columns in the order of the stored inputs.
class OrderedRows {
 public:
  OrderedRows(const QuantizedLinearParams& params, int workers, Workspace& workspace);

  /// Valid until the worker's next call.
  [[nodiscard]] const std::byte* row(int64_t index, int worker) const;

 private:
  const QuantizedLinearParams& params_;
  PerWorker<std::byte> scratch_;
};

/// The groups of each panel of a block.
class BlockGroups {
 public:
  BlockGroups(const WeightView& weight, const GemmBlock& block) {
    for (std::size_t slot = 0; slot < block.panels.size(); ++slot)
      groups_[slot].open(weight, block.panels[slot]);
  }

  const PanelGroups& operator[](std::size_t slot) const { return groups_[slot]; }

 private:
  PanelGroups groups_[kPanelSlots];
};

/// What multiplies all sums of a row: `product_scale`, and x's scale unless that has groups.
inline float row_factor(const QuantizedLinearParams& params, int64_t row) {
  return params.product_scale * (params.x_scales.group_size == 0 ? params.x_scales.at(row) : 1.0F);
}

/// Multiplies a block's sums by `row_factor`, `gain` and the weight's global scale, and with
/// `by_channel` by each channel's scale, if the weight `scales_after_sum`.
void scale_sums(const QuantizedLinearParams& params, const WeightReader& reader,
                const GemmBlock& block, const BlockGroups& groups, bool by_channel, float gain);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
