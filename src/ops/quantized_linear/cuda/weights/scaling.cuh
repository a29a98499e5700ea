// The scales, zeros and offsets of a thread's channels.
#pragma once

#include "ops/quantized_linear/cuda/weights/stage.cuh"

namespace tilewright::cuda {

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;

/// In each half, the power of two from which `T` counts in ones.
template <class T>
inline constexpr unsigned kAlignerOf = std::is_same_v<T, BFloat16> ? 0x43004300 : 0x64006400;

/// weight = (code - zero) · scale + offset
struct Scaling {
  float scale = 0;
  float offset = 0;
  int zero = 0;
};

/// Values in any of the dtypes of scales. `load.template operator()<Bits>(i)` reads one. The choice
/// comes first, so that the loads are in flight together.
template <int kCount, class Load>
TILEWRIGHT_DEVICE Values<kCount> scale_values(DType dtype, const Load& load) {
  const auto each = [&]<class Bits>(Bits /*type*/, const auto& convert) {
    return generate<kCount>([&](int i) { return convert(load.template operator()<Bits>(i)); });
  };
  if (dtype == DType::kBFloat16) {
    return each(std::uint16_t{}, [](unsigned bits) { return decode_pair<BFloat16>(bits).x; });
  }
  if (dtype == DType::kFloat16) {
    return each(std::uint16_t{}, [](unsigned bits) { return decode_pair<Float16>(bits).x; });
  }
  if (dtype == DType::kFloat32) return each(float{}, [](float value) { return value; });
  if (dtype == DType::kUInt8)
    return each(std::uint8_t{}, [](int code) { return decode_e8m0(code); });
  return each(std::uint8_t{}, [](unsigned code) { return decode_pair<Float8E4M3>(code).x; });
}

/// From the windows of a stage. Groups are counted from the stage's first.
template <int kChannels>
class StagedScaling {
 public:
  /// `channels` are counted in a part. They have the same places in every part's windows.
  TILEWRIGHT_DEVICE StagedScaling(const StagedWeight& weight, const int (&channels)[kChannels])
      : weight_(weight) {
    const StagedTable& zeros = weight.tables[kZeros];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      // QQQ has no other table, so its scales take the place of those.
      places_[kScales][i] = weight.tables[kScales].place_of(channels[i]) +
                            weight.tables[kTable].place_of(channels[i]);
      places_[kOffsets][i] = weight.tables[kOffsets].place_of(channels[i]);
      const unsigned place = zeros.place_of(channels[i]);
      zero_bits_[i] = zeros.bits == 0 ? 0 : static_cast<int>(place % 32);
      places_[kZeros][i] = static_cast<int>(
          zeros.bits == 0 ? place : place / 32 * zeros.word_stride + place % 32 / 8);
    }
  }

  [[nodiscard]] TILEWRIGHT_DEVICE int group_of(const StagedPart& part, int input) const {
    return input / weight_.group_size - part.first_group;
  }

  /// These three give the values of all the channels for one group, and then for the next.
  template <int kGroups>
  [[nodiscard]] TILEWRIGHT_DEVICE auto scales(const StagedPart& part,
                                              const int (&groups)[kGroups]) const {
    return floats(kScales, part, groups, 1.0F);
  }

  template <int kGroups>
  [[nodiscard]] TILEWRIGHT_DEVICE auto offsets(const StagedPart& part,
                                               const int (&groups)[kGroups]) const {
    return floats(kOffsets, part, groups, 0.0F);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE bool has_offsets() const {
    return weight_.tables[kOffsets].dtype != DType::kOther;
  }

  /// `scales` in a 16-bit type, which they usually have already.
  template <class T, int kGroups>
  [[nodiscard]] TILEWRIGHT_DEVICE auto rounded_scales(const StagedPart& part,
                                                      const int (&groups)[kGroups]) const {
    static_assert(kChannels == 2);
    constexpr DType kOwn = std::is_same_v<T, BFloat16> ? DType::kBFloat16 : DType::kFloat16;
    if (weight_.tables[kScales].dtype != kOwn) return encode<T>(scales(part, groups));
    Chunk<T, 2 * kGroups> pairs;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int first = start(kScales, part, groups[i]);
      pairs.words[i] = joined(shared_at<std::uint16_t>(first + places_[kScales][0]),
                              shared_at<std::uint16_t>(first + places_[kScales][1]));
    }
    return pairs;
  }

  /// `kMayStraddle` allows for 3-bit fields.
  template <bool kMayStraddle, int kGroups>
  TILEWRIGHT_DEVICE void zeros(const StagedPart& part, const int (&groups)[kGroups],
                               int (&results)[kGroups * kChannels]) const {
    const StagedTable& copy = weight_.tables[kZeros];
#pragma unroll
    for (int& each : results) each = weight_.view.zero;
    if (copy.dtype == DType::kOther) return;
    const unsigned mask = copy.bits == 0 ? 255 : (1U << copy.bits) - 1;
#pragma unroll
    for (int i = 0; i < kGroups * kChannels; ++i) {
      const int bit = zero_bits_[i % kChannels];
      const int byte = start(kZeros, part, groups[i / kChannels]) + places_[kZeros][i % kChannels];
      unsigned bits = shared_at<std::uint8_t>(byte);
      if (kMayStraddle && copy.bits == 3 && bit % 8 > 5) {
        const int step = bit < 24 ? 1 : copy.word_stride - 3;
        bits |= shared_at<std::uint8_t>(byte + step) << 8;
      }
      results[i] += static_cast<int>(bits >> (bit & 7) & mask);
    }
  }

  /// Two copies of an f16.
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned qqq_scale(const StagedPart& part, int group) const {
    return shared_at<std::uint16_t>(start(kTable, part, group) + places_[kScales][0]) * 0x10001U;
  }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE int start(Source source, const StagedPart& part,
                                            int group) const {
    return part.at[source] + group * weight_.tables[source].group_stride;
  }

  template <int kGroups, int kCount = kGroups * kChannels>
  [[nodiscard]] TILEWRIGHT_DEVICE Values<kCount> floats(Source source, const StagedPart& part,
                                                        const int (&groups)[kGroups],
                                                        float absent) const {
    const DType dtype = weight_.tables[source].dtype;
    if (dtype == DType::kOther) return generate<kCount>([&](int /*i*/) { return absent; });
    return scale_values<kCount>(dtype, [&]<class Bits>(int i) {
      return shared_at<Bits>(start(source, part, groups[i / kChannels]) +
                             places_[source][i % kChannels]);
    });
  }

  const StagedWeight& weight_;
  int places_[kTable][kChannels];
  int zero_bits_[kChannels];
};

/// From global memory, for irregular weights.
class LookedUpScaling {
 public:
  TILEWRIGHT_DEVICE LookedUpScaling(const StagedWeight& weight, PartPlace part, int own_channel)
      : view_(weight.view) {
    const int channel = min(part.first_channel + own_channel, static_cast<int>(view_.channels) - 1);
    const auto locate = [&](const GroupTable& table, int64_t step) {
      const Place place = table ? table.locate(channel) : Place{};
      return Place{place.row + part.matrix * step, place.bit};
    };
    scale_ = locate(view_.scales, weight.steps.scales);
    offset_ = locate(view_.offsets, weight.steps.offsets);
    zero_ = locate(view_.zeros, weight.steps.zeros);
  }

  /// -1 for an input that is past the end, or names a group that is not there.
  TILEWRIGHT_DEVICE static int group_of(const StagedWeight& weight, int matrix, int input) {
    if (input >= weight.depth()) return -1;
    if (!weight.view.groups) return input / weight.group_size;
    const int64_t group = weight.view.groups.moved(matrix * weight.steps.groups)[input];
    const bool exists = Range{0, weight.view.group_count}.contains(group);
    return weight.in_groups.holds(exists, group) ? static_cast<int>(group) : -1;
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Scaling at(int group) const {
    if (group < 0) return {};
    return {.scale = view_.scales ? view_.scales.value(scale_, group) : 1.0F,
            .offset = view_.offsets ? view_.offsets.value(offset_, group) : 0.0F,
            .zero = view_.zero + (view_.zeros ? view_.zeros.field(zero_, group) : 0)};
  }

 private:
  const WeightView& view_;
  Place scale_{};
  Place offset_{};
  Place zero_{};
};

}  // namespace tilewright::cuda
