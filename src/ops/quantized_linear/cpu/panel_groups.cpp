#include "ops/quantized_linear/cpu/panel_groups.h"

#include "cpu/convert.h"
#include "cpu/simd/quads.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

struct E8M0 {
  std::uint8_t bits;
};

template <class T>
TILEWRIGHT_INLINE F32 value_of(U32 bits) {
  if constexpr (std::is_same_v<T, BFloat16>) return F32(bits << 16);
  if constexpr (std::is_same_v<T, Float16>) return QuadLanes::from_half(bits);
  if constexpr (std::is_same_v<T, Float8E4M3>)
    return e4m3_of_quads(bits, 0) * kQuickLoadGain<Float8E4M3>;
  if constexpr (std::is_same_v<T, E8M0>) return F32(e8m0_as_float_bits(I32(bits)));
  return F32(bits);
}

}  // namespace

template <class Bits, class Take>
TILEWRIGHT_INLINE void PanelTable::load_bits(Range groups, Spread spread, const Take& take) const {
  // Locals, which the stores of `take` cannot alias.
  const int64_t stride = table_->group_stride;
  const int64_t ahead = ahead_;
  const std::byte* first = first_ + groups.begin * stride;
  const auto bits_of_part = [&](int part) {
    const auto at = [&](int64_t offset) { return *reinterpret_cast<const Bits*>(first + offset); };
    if (spread == Spread::kShared) return U32{} + at(0);
    if (spread == Spread::kScattered)
      return make_words([&](int lane) { return at(offsets_[part * kLanes + lane]); });
    const std::byte* const own = first + part * kLanes * sizeof(Bits);
    if constexpr (sizeof(Bits) == 1) return load_bytes_as_words(own);
    if constexpr (sizeof(Bits) == 2) return U32(zero_extend(load_halves(own, Full{})));
    return load_quads(own);
  };
  for (int64_t index = 0; index < groups.size(); ++index, first += stride) {
    prefetch(first + ahead);
    for (int part = 0; part < kPanelParts; ++part) take(index, part, bits_of_part(part));
  }
}

template <class T, PanelTable::Spread kSpread>
[[gnu::flatten]] void PanelTable::load_as(const PanelTable& self, float* target, Range groups,
                                          float factor) {
  constexpr int64_t kStride = sizeof(SpanWeights) / sizeof(float);
  self.load_bits<BitsOf<T>>(groups, kSpread, [&](int64_t index, int part, U32 bits) {
    store(target + index * kStride + part * kLanes, value_of<T>(bits) * factor);
  });
}

void PanelTable::open(const GroupTable& table, int64_t panel, int64_t next_panel,
                      int64_t channels) {
  table_ = &table;
  const auto channel = static_cast<int>(panel * kPanelWidth);
  const int64_t start = table.locate(channel).row;
  first_ = table.data + start;
  ahead_ = table.locate(static_cast<int>(next_panel * kPanelWidth)).row - start;
  const bool plain = table.order == ChannelOrder::kNatural && table.bits == 0;
  if (plain && (table.channels_each % kPanelWidth == 0 || table.channels_each >= channels)) {
    spread_ = Spread::kShared;
  } else if (plain && table.channels_each == 1 && table.channel_stride == size_of(table.dtype) &&
             channel + kPanelWidth <= channels) {
    spread_ = Spread::kConsecutive;
  } else {
    spread_ = Spread::kScattered;
    for (int lane = 0; lane < kPanelWidth; ++lane) {
      const Place place = table.locate(std::min(channel + lane, static_cast<int>(channels) - 1));
      offsets_[lane] = place.row - start;
      shifts_[lane] = place.bit;
    }
  }
  const auto choose = [&]<class T>() {
    if (spread_ == Spread::kShared) return &load_as<T, Spread::kShared>;
    return spread_ == Spread::kScattered ? &load_as<T, Spread::kScattered>
                                         : &load_as<T, Spread::kConsecutive>;
  };
  if (table.dtype == DType::kUInt8) {
    load_ = choose.operator()<E8M0>();
  } else {
    load_ = table.dtype == DType::kFloat8E4M3 ? choose.operator()<Float8E4M3>()
                                              : visit_float(table.dtype, choose);
  }
}

[[gnu::flatten]] void PanelTable::load_zeros(SpanWeights* target, Range groups, float term) const {
  const auto put = [&](int64_t index, int part, U32 zeros) {
    store(target[index].zero + part * kLanes, QuadLanes::to_float(zeros) + term);
  };
  const int bits = table_->bits;
  if (bits == 0) return load_bits<std::uint8_t>(groups, spread_, put);
  load_bits<std::uint32_t>(groups, Spread::kScattered, [&](int64_t index, int part, U32 words) {
    if (32 % bits == 0) {
      return put(index, part, words >> load_quads(shifts_ + part * kLanes) & ((1U << bits) - 1));
    }
    // A field may go on in the next word.
    put(index, part, make_words([&](int lane) {
          const int own = part * kLanes + lane;
          return table_->field({first_ - table_->data + offsets_[own], shifts_[own]},
                               groups.begin + index);
        }));
  });
}

void PanelGroups::open(const WeightView& weight, int64_t panel, int64_t next_panel) {
  weight_ = &weight;
  if (weight.scales) scales_.open(weight.scales, panel, next_panel, weight.channels);
  if (weight.zeros) zeros_.open(weight.zeros, panel, next_panel, weight.channels);
  if (weight.offsets) offsets_.open(weight.offsets, panel, next_panel, weight.channels);
}

void PanelGroups::load(SpanWeights* target, Range groups) const {
  if (weight_->scales) {
    scales_.load_values(target->scale, groups, weight_->unit);
  } else {
    for (int64_t i = 0; i < groups.size(); ++i) fill(target[i].scale, kPanelWidth, weight_->unit);
  }
  if (weight_->zeros) zeros_.load_zeros(target, groups, static_cast<float>(weight_->zero));
  if (weight_->offsets) offsets_.load_values(target->offset, groups);
}

void PanelGroups::load_spans(SpanWeights* target, Range inputs, int64_t span,
                             int64_t group_size) const {
  int64_t group = inputs.begin / group_size;
  if (span == group_size) return load(target, {group, ceil_div(inputs.end, span)});
  for (int64_t input = inputs.begin; input < inputs.end; input += span) {
    if (input == (group + 1) * group_size) ++group;
    load(target++, {group, group + 1});
  }
}

void PanelGroups::load_factors(float* target, float factor, bool by_channel) const {
  if (by_channel) factor *= weight_->unit;
  by_channel && weight_->scales ? scales_.load_values(target, {0, 1}, factor)
                                : fill(target, kPanelWidth, factor);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
