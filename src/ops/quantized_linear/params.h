#pragma once

#include "ops/linear/params.h"
#include "ops/quantized_linear/weight.h"

namespace tilewright {

/// What an int8 or e4m3 x has to be multiplied by. Strides are in floats, and may be 0.
struct RowScales {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t group_stride = 0;
  int64_t group_size = 0;  ///< A multiple of 32, or 0 if a row has one scale.

  [[nodiscard]] TILEWRIGHT_INLINE float at(int64_t row, int64_t group = 0) const {
    return data == nullptr ? 1.0F : data[row * row_stride + group * group_stride];
  }
};

struct QuantizedLinearParams {
  static constexpr const char* kName = "quantized_linear";
  Epilogue epilogue;
  Rows x;
  WeightView weight;
  RowScales x_scales;
  /// These two are for one group of integer codes without zeros. `x_zeros` has an element for each
  /// row, or none, which means 1. `weight_sums` is contiguous int32 or f32.
  Integers x_zeros;
  List weight_sums;
  float product_scale;
};

struct DequantizeWeightParams {
  static constexpr const char* kName = "dequantize_weight";
  Tensor out;
  WeightView weight;
};

struct RepackWeightParams {
  static constexpr const char* kName = "repack_weight";
  ByteRows out;
  WeightFormat out_format;
  GroupTable scales_out;  ///< Channels that complete the last tile repeat the last channel.
  GroupTable zeros_out;
  WeightView weight;

  /// Writes a channel's entries of `scales_out` and `zeros_out`.
  TILEWRIGHT_INLINE void copy_groups(int channel, Range groups) const {
    const int source = channel < weight.channels ? channel : static_cast<int>(weight.channels) - 1;
    if (scales_out) {
      const Place from = weight.scales.locate(source);
      const Place to = scales_out.locate(channel);
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        for (int64_t byte = 0; byte < size_of(scales_out.dtype); ++byte) {
          scales_out.at(to, group)[byte] = weight.scales.at(from, group)[byte];
        }
      }
    }
    if (zeros_out) {
      const Place from = weight.zeros.locate(source);
      const Place to = zeros_out.locate(channel);
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        *zeros_out.at(to, group) =
            static_cast<std::byte>(weight.zeros.field(from, group) + weight.zero);
      }
    }
  }
};

}  // namespace tilewright
