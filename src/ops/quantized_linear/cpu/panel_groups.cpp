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

template <class Bits>
TILEWRIGHT_INLINE auto PanelTable::load_bits(int64_t group, int part, Spread spread) const {
  const std::byte* const first = first_ + group * table_->group_stride;
  if (part == 0) prefetch(first + ahead_);
  const auto at = [&](int64_t offset) { return *reinterpret_cast<const Bits*>(first + offset); };
  if (spread == Spread::kShared) return U32{} + at(0);
  if (spread == Spread::kScattered)
    return make_words([&](int lane) { return at(offsets_[part * kLanes + lane]); });
  const std::byte* const own = first + part * kLanes * sizeof(Bits);
  if constexpr (sizeof(Bits) == 1) return load_bytes_as_words(own);
  if constexpr (sizeof(Bits) == 2) return U32(zero_extend(load_halves(own, Full{})));
  return load_quads(own);
}

template <class T, PanelTable::Spread kSpread>
void PanelTable::load_as(const PanelTable& self, float* target, int64_t group, float factor) {
  for (int part = 0; part < kPanelParts; ++part) {
    store(target + part * kLanes,
          value_of<T>(self.load_bits<BitsOf<T>>(group, part, kSpread)) * factor);
  }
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

void PanelTable::load_zeros(float* target, int64_t group, float term) const {
  const int bits = table_->bits;
  for (int part = 0; part < kPanelParts; ++part) {
    U32 zeros;
    if (bits == 0) {
      zeros = load_bits<std::uint8_t>(group, part, spread_);
    } else if (32 % bits == 0) {
      zeros = load_bits<std::uint32_t>(group, part, Spread::kScattered) >>
                  load_quads(shifts_ + part * kLanes) &
              ((1U << bits) - 1);
    } else {  // A field may go on in the next word.
      zeros = make_words([&](int lane) {
        const int own = part * kLanes + lane;
        return table_->field({first_ - table_->data + offsets_[own], shifts_[own]}, group);
      });
    }
    store(target + part * kLanes, QuadLanes::to_float(zeros) + term);
  }
}

void PanelGroups::open(const WeightView& weight, int64_t panel, int64_t next_panel) {
  weight_ = &weight;
  if (weight.scales) scales_.open(weight.scales, panel, next_panel, weight.channels);
  if (weight.zeros) zeros_.open(weight.zeros, panel, next_panel, weight.channels);
  if (weight.offsets) offsets_.open(weight.offsets, panel, next_panel, weight.channels);
}

void PanelGroups::load(SpanWeights& target, int64_t group) const {
  if (weight_->scales) {
    scales_.load_values(target.scale, group, weight_->unit);
  } else {
    fill(target.scale, kPanelWidth, weight_->unit);
  }
  if (weight_->zeros) zeros_.load_zeros(target.zero, group, static_cast<float>(weight_->zero));
  if (weight_->offsets) offsets_.load_values(target.offset, group);
}

[[gnu::flatten]] void PanelGroups::load_spans(SpanWeights* target, Range inputs, int64_t span,
                                              int64_t group_size) const {
  int64_t group = inputs.begin / group_size;
  for (int64_t input = inputs.begin; input < inputs.end; input += span) {
    if (input == (group + 1) * group_size) ++group;
    load(*target++, group);
  }
}

void PanelGroups::load_factors(float* target, float factor, bool by_channel) const {
  if (by_channel) factor *= weight_->unit;
  by_channel && weight_->scales ? scales_.load_values(target, 0, factor)
                                : fill(target, kPanelWidth, factor);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
