// The scales, zeros and offsets of a panel's 16 channels, a group at a time.
#pragma once

#include "cpu/multiply/multiplier.h"
#include "ops/quantized_linear/weight.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// One table. It works out where each channel's values lie once, for all groups.
class PanelTable {
 public:
  void open(const GroupTable& table, int64_t panel, int64_t next_panel, int64_t channels);

  /// Scales or offsets, times `factor`. Each group's lie a `SpanWeights` after the last's.
  void load_values(float* target, Range groups, float factor = 1.0F) const {
    load_(*this, target, groups, factor);
  }
  /// Zeros, plus `term`.
  void load_zeros(SpanWeights* target, Range groups, float term) const;

 private:
  enum class Spread : std::uint8_t { kConsecutive, kShared, kScattered };

  template <class T, Spread kSpread>
  static void load_as(const PanelTable& self, float* target, Range groups, float factor);

  /// Calls `take(index, part, bits)` for each vector of each group.
  template <class Bits, class Take>
  void load_bits(Range groups, Spread spread, const Take& take) const;

  const GroupTable* table_;
  const std::byte* first_;
  int64_t ahead_;  // From `first_` to the values of the next panel, which are prefetched.
  Spread spread_;
  void (*load_)(const PanelTable& self, float* target, Range groups, float factor);
  int64_t offsets_[kPanelWidth];  // From `first_`, if scattered.
  std::uint32_t shifts_[kPanelWidth];
};

class PanelGroups {
 public:
  /// Not a constructor: a task has room for many of these, and setting them all would show.
  void open(const WeightView& weight, int64_t panel, int64_t next_panel);

  /// Sets each group's scale, which includes the weight's `unit`, and the zero and offset if it has
  /// those.
  void load(SpanWeights* target, Range groups) const;

  /// The same for each `span` of `inputs`. `span` divides `group_size`.
  void load_spans(SpanWeights* target, Range inputs, int64_t span, int64_t group_size) const;

  /// 16 times `factor`, with `by_channel` times the scale of each channel's only group.
  void load_factors(float* target, float factor, bool by_channel) const;

 private:
  const WeightView* weight_;
  PanelTable scales_;
  PanelTable zeros_;
  PanelTable offsets_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
