// The input of a projection, which `x_code` may have quantised first.
#pragma once

#include "ops/experts/params.h"
#include "ops/grouped_linear/cpu/grouped_gemm.h"
#include "ops/quantize/code_range.h"
#include "ops/quantize/cpu/quantize_row.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class ProjectionInput {
 public:
  /// Becomes the x of `product`, for up to `rows` rows of `values` at a time.
  ProjectionInput(const MixExpertsParams& params, const Rows& values, int64_t rows,
                  QuantizedLinearParams& product, Workspace& workspace)
      : values_(values) {
    product.x = values;
    if (params.x_code == InputCode::kNone) return;
    const bool integer = params.x_code == InputCode::kInt8;
    const int64_t width = product.weight.depth;
    const int64_t size = params.x_group_size > 0 ? std::min(params.x_group_size, width) : width;
    const int64_t groups = ceil_div(width, size);
    auto* const scales = workspace.take<float>(rows * groups);
    product.x = take_rows(workspace, integer ? DType::kInt8 : DType::kFloat8E4M3, rows, width);
    product.x_scales = {.data = scales,
                        .row_stride = groups,
                        .group_stride = 1,
                        .group_size = groups > 1 ? size : 0};
    const auto [lowest, highest] = code_range(product.x.dtype());
    const int64_t bytes = size_of(DType::kFloat32);
    quantizer_ = {.out = {.rows = product.x,
                          .scales = {reinterpret_cast<std::byte*>(scales), groups * bytes, bytes,
                                     DType::kFloat32},
                          .width = width,
                          .group_size = size,
                          .group_count = groups},
                  .scaling = Scaling::kPerGroup,
                  .formula = Formula::kReciprocal,
                  .lowest = lowest,
                  .highest = highest};
  }

  /// Readies `rows` of the values. Returns the row of the product's x that has the first of them.
  [[nodiscard]] int64_t load(Range rows) const {
    const Codes& codes = quantizer_.out;
    if (!codes.rows) return rows.begin;
    const int workers = workers_for(rows.size() * codes.width, kValuesPerWorker);
    parallel_ranges(rows.size(), workers, [&](Range own, int /*worker*/) {
      for (int64_t row = own.begin; row < own.end; ++row) {
        quantize_row(quantizer_, row, {0, codes.group_count}, values_.row(rows.begin + row),
                     values_.row(rows.begin + std::min(row + 1, own.end - 1)), values_.dtype());
      }
    });
    return 0;
  }

 private:
  Rows values_;
  Quantizer quantizer_{};
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
