#include "ops/quantized_linear/cpu/operands.h"

#include "ops/gather/cpu/gather_rows.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

/// Rows are best read one panel after the other, but a float product of one panel would wait for
/// each sum before the next.
bool goes_singly(const WeightReader& reader, const Multiplier& multiplier) {
  return reader.is_in_rows() && multiplier.left == DType::kInt8;
}

/// What is unpacked at once should stay in L1. In place that is only the scales.
int64_t streaming_depth(const WeightReader& reader, const Multiplier& multiplier, bool in_place) {
  if (in_place) return std::clamp(32 * reader.group_size(), 4 * kUnitInputs, 16 * kUnitInputs);
  return goes_singly(reader, multiplier) ? 4 * kUnitInputs : kUnitInputs;
}

}  // namespace

OrderedRows::OrderedRows(const QuantizedLinearParams& params, int workers, Scratch& scratch)
    : params_(params),
      scratch_(scratch.take_each<std::byte>(
          workers, params.weight.order.count() * size_of(params.x.dtype()))) {}

const std::byte* OrderedRows::row(int64_t index, int worker) const {
  const Integers& order = params_.weight.order;
  if (!order) return params_.x.row(index);
  const auto gather_as = [&]<class T>() {
    gather_rows<T, 1>({reinterpret_cast<T*>(scratch_[worker])}, {params_.x.row<T>(index)}, order,
                      order.count());
  };
  size_of(params_.x.dtype()) == 1 ? gather_as.operator()<std::byte>()
                                  : visit_float(params_.x.dtype(), gather_as);
  return scratch_[worker];
}

PanelWalk::PanelWalk(const QuantizedLinearParams& params, const WeightReader& reader,
                     const Multiplier& multiplier, bool in_place, int64_t panels_at_once,
                     const GemmSite& site)
    : reader_(reader),
      blocking_({.rows = site.rows(),
                 .is_alone = site.is_alone(),
                 .channels = params.weight.channels,
                 .depth = params.weight.depth,
                 .width = params.epilogue.width,
                 .source = in_place ? PanelSource::kInPlace : PanelSource::kDecoded,
                 .depth_step = kUnitInputs,
                 .streaming_depth = streaming_depth(reader, multiplier, in_place),
                 .panels = reader.panels_together()},
                multiplier),
      at_once_(panels_at_once),
      one_by_one_(blocking_.streaming && goes_singly(reader, multiplier)),
      panels_(site.scratch().take_each<OpenPanel>(blocking_.workers, blocking_.slots)) {}

const OpenPanel* PanelWalk::open(const GemmBlock& block) const {
  OpenPanel* const panels = panels_[block.worker];
  const std::size_t count = block.panels.size();
  Range neighbours;
  for (std::size_t slot = 0; slot < count; ++slot) {
    const int64_t own = block.panels[slot];
    if (!neighbours.contains(own)) neighbours = block.neighbours_from(slot);
    if (one_by_one_ && slot + 1 < count) {
      panels[slot].open(reader_.view(), own, block.panels[slot + 1], neighbours);
    } else {
      panels[slot].open(reader_.view(), own, block.next_panel(one_by_one_ ? 0 : slot), neighbours,
                        block.next_offset);
    }
  }
  return panels;
}

void scale_sums(const QuantizedLinearParams& params, const GemmBlock& block,
                const OpenPanel* panels, bool by_channel, float gain) {
  const float factor = gain * params.weight.global_scale.value_or(0, 1.0F);
  alignas(kCacheLine) float factors[kPanelSlots * kPanelWidth];
  for (std::size_t slot = 0; slot < block.panels.size(); ++slot) {
    panels[slot].groups.load_factors(factors + slot * kPanelWidth, factor, by_channel);
  }
  for (int64_t row = 0; row < block.rows.size(); ++row) {
    const float own = row_factor(params, block.x_rows[row]);
    float* const sums = block.row_sums(row);
    for (int64_t i = 0; i < block.width(); i += kLanes)
      store(sums + i, load(sums + i) * load(factors + i) * own);
    if (params.weight_sums.dtype() != DType::kFloat32) continue;
    const float lost = -static_cast<float>(x_zero(params, block.x_rows[row])) * own;
    for_each_correction(params, block, row, [&](float* some, I32 weight_sums) {
      store(some, fma(F32(weight_sums), splat(lost), load(some)));
    });
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
