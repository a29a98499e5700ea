// The left operand of a product of codes: a copy of x, and what each of its spans needs.
//
// A float x meets integer codes as three int8 digits of a 23-bit fixed-point number, with an
// exponent for each span. That keeps about as much as an f32 sum would, and byte products are so
// much cheaper than decoding weights that three of them win while rows are few.
#pragma once

#include "ops/quantized_linear/cpu/operands.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class CodeRows {
 public:
  static constexpr int kDigits = 3;

  /// The rows of the copy, whose values are `operand`, for each row of x.
  static int64_t rows_each(const QuantizedLinearParams& params, DType operand) {
    return operand == DType::kInt8 && params.x.dtype() != DType::kInt8 ? kDigits : 1;
  }

  /// `span` may be the whole depth. Codes have `zero` as theirs.
  CodeRows(const QuantizedLinearParams& params, const Multiplier& multiplier, int64_t rows,
           int64_t span, int zero, Scratch& scratch);

  /// From `values`, which are row `source` of x.
  void copy(int64_t row, const std::byte* values, int64_t source) const;

  [[nodiscard]] int64_t stride() const { return stride_; }
  [[nodiscard]] int64_t spans_stride() const { return rows_; }
  [[nodiscard]] bool has_scales() const { return each_ > 1 || params_.x_scales.group_size > 0; }

  [[nodiscard]] std::byte* at(int64_t row, int64_t input) const {
    return data_ + row * each_ * stride_ + input * size_of(operand_);
  }
  [[nodiscard]] SpanRow* spans_at(int64_t row, int64_t input) const {
    return spans_ + input / span_ * rows_ + row * each_;
  }

 private:
  template <class T>
  void split(int64_t row, const T* values) const;

  template <class Sum>
  [[nodiscard]] SpanRow span_row(Sum sum, float scale) const {
    return {.start = std::bit_cast<std::int32_t>(static_cast<Sum>(-zero_) * sum),
            .sum = static_cast<float>(sum),
            .scale = scale};
  }

  const QuantizedLinearParams& params_;
  DType operand_;
  int64_t each_;
  int64_t rows_;
  int64_t span_;
  int zero_;
  int64_t stride_;
  std::byte* data_;
  SpanRow* spans_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
