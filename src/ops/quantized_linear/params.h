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
};

}  // namespace tilewright
