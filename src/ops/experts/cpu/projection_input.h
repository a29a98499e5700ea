// The input of a projection, which `x_code` may have quantised first.
#pragma once

#include "ops/experts/input_codes.h"
#include "ops/grouped_linear/cpu/grouped_gemm.h"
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
    const InputCodes form(params, product.weight.depth);
    quantizer_ = form.attach(product, take_rows(workspace, form.dtype, rows, form.width),
                             workspace.take<float>(rows * form.groups));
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
