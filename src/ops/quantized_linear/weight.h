// What kernels see of a checked `QuantizedWeight`.
#pragma once

#include "core/views.h"
#include "formats/fp8.h"
#include "formats/weights/block.h"
#include "formats/weights/places.h"

namespace tilewright {

/// A value for each channel and group: scales, offsets or zeros. Strides are in bytes.
struct GroupTable {
  /// The channels that `repack_weight` keeps together.
  static constexpr int kTile = 32;

  std::byte* data = nullptr;
  int64_t tile_stride = 0;
  int64_t channel_stride = 0;  ///< If `bits` is set, from each word to the next.
  int64_t group_stride = 0;
  int channels_each = 1;  ///< That share a value.
  DType dtype = DType::kOther;
  ChannelOrder order = ChannelOrder::kNatural;
  std::uint8_t bits = 0;  ///< Of zeros that are packed in words.
  bool is_interleaved = false;

  TILEWRIGHT_INLINE explicit operator bool() const { return data != nullptr; }

  /// Where a channel's value for the first group is. For packed zeros that is a word and a bit.
  [[nodiscard]] TILEWRIGHT_INLINE Place locate(int channel) const {
    int64_t index = position_in(order, channels_each == 1 ? channel : channel / channels_each);
    if (bits == 0) return {index / kTile * tile_stride + index % kTile * channel_stride, 0};
    if (is_interleaved) index = interleaved(index, bits);
    return {index * bits / 32 * channel_stride, index * bits % 32};
  }

  [[nodiscard]] TILEWRIGHT_INLINE std::byte* at(Place place, int64_t group) const {
    return data + place.row + group * group_stride;
  }

  /// A scale or an offset.
  [[nodiscard]] TILEWRIGHT_INLINE float value(Place place, int64_t group) const {
    const std::byte* const address = at(place, group);
    const int byte = static_cast<int>(*address);
    if (dtype == DType::kUInt8) return decode_e8m0(byte);
    if (dtype == DType::kFloat8E4M3) return decode_float8<Float8E4M3>(byte);
    return visit_float(
        dtype, [&]<class T>() { return static_cast<float>(*reinterpret_cast<const T*>(address)); });
  }

  /// A zero, as it is stored.
  [[nodiscard]] TILEWRIGHT_INLINE int field(Place place, int64_t group) const {
    const std::byte* const address = at(place, group);
    if (bits == 0) return static_cast<int>(*address);
    unsigned word = *reinterpret_cast<const unsigned*>(address) >> place.bit;
    if (place.bit + bits > 32) {
      word |= *reinterpret_cast<const unsigned*>(address + channel_stride) << (32 - place.bit);
    }
    return static_cast<int>(word & ((1U << bits) - 1));
  }
};

/// Rows of bytes.
struct ByteRows {
  std::byte* data = nullptr;
  int64_t stride = 0;
  int64_t width = 0;

  TILEWRIGHT_INLINE explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] TILEWRIGHT_INLINE std::byte* row(int64_t index) const {
    return data + index * stride;
  }
};

struct WeightView {
  int64_t channels;
  int64_t depth;
  WeightFormat format;
  WeightCode code;
  DType float_dtype;  ///< Of `WeightCode::kFloat`.
  ByteRows codes;
  /// The positions of `kMarlinSparse`, or the codebooks of `kAqlm`, one in each row.
  ByteRows table;
  GroupTable scales;
  GroupTable offsets;
  GroupTable zeros;
  GroupTable qqq_scales;  ///< In groups of `qqq_group_size`.
  int64_t qqq_group_size;
  int64_t group_size;  ///< At least 1. It has no meaning with `groups`.
  int64_t group_count;
  /// Added to each of `zeros`, or the zero of every group, for the quads that decoders give. It is
  /// 128 for int8 and QQQ, 8 for int4, and 0 for floats and AQLM. ggml's blocks have their own.
  int zero;
  float unit;  ///< What one step of such a quad is worth, before the scales: ½ for e2m1.
  Integers groups;
  Integers order;
  Floats global_scale;

  /// Whether the quads are integers.
  [[nodiscard]] TILEWRIGHT_INLINE bool is_integer() const {
    return code != WeightCode::kE4M3 && code != WeightCode::kFloat && format != WeightFormat::kAqlm;
  }

  /// Whether some channel's scale or zero changes along its inputs.
  [[nodiscard]] TILEWRIGHT_INLINE bool is_grouped() const {
    return group_count > 1 || is_ggml(code);
  }

  /// What multiplies every weight, beside its scale.
  [[nodiscard]] TILEWRIGHT_INLINE float factor() const {
    return unit * global_scale.value_or(0, 1.0F);
  }
};

}  // namespace tilewright
