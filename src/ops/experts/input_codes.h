// How `x_code` quantises the input of a projection.
#pragma once

#include "ops/experts/params.h"
#include "ops/quantize/code_range.h"
#include "ops/quantize/params.h"

namespace tilewright {

struct InputCodes {
  InputCodes(const MixExpertsParams& params, int64_t row_width)
      : dtype(params.x_code == InputCode::kInt8 ? DType::kInt8 : DType::kFloat8E4M3),
        width(row_width),
        group_size(params.x_group_size > 0 ? std::min(params.x_group_size, width) : width),
        groups(ceil_div(width, group_size)) {}

  /// Makes `codes`, with `groups` `scales` for each row, the x of `product`. Returns what fills
  /// them.
  Quantizer attach(QuantizedLinearParams& product, const Rows& codes, float* scales,
                   bool by_group = false) const {
    const int64_t row_stride = by_group ? 1 : groups;
    const int64_t group_stride = by_group ? codes.count() : 1;
    product.x = codes;
    product.x_scales = {.data = scales,
                        .row_stride = row_stride,
                        .group_stride = group_stride,
                        .group_size = groups > 1 ? group_size : 0};
    const auto [lowest, highest] = code_range(dtype);
    const int64_t size = size_of(DType::kFloat32);
    return {.out = {.rows = codes,
                    .scales = {reinterpret_cast<std::byte*>(scales), row_stride * size,
                               group_stride * size, DType::kFloat32},
                    .width = width,
                    .group_size = group_size,
                    .group_count = groups},
            .scaling = Scaling::kPerGroup,
            .formula = Formula::kReciprocal,
            .lowest = lowest,
            .highest = highest};
  }

  DType dtype;
  int64_t width;
  int64_t group_size;
  int64_t groups;
};

}  // namespace tilewright
