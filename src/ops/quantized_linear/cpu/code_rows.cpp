#include "ops/quantized_linear/cpu/code_rows.h"

#include "cpu/convert.h"
#include "cpu/simd/quads.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int kFractionBits =
    21;  // With the leading one and the sign, the top digit keeps a bit spare.
constexpr int kLowestExponent = 127 - 100;  // Keeps the unit, and its inverse, normal.

int sum_of_bytes(const std::byte* bytes, int64_t count) {
  I32 sums{};
  vectorize<kLanes>(ceil_div(count, 4), [&](int64_t i, auto lanes) {
    sums = dot_bytes<true>(U32{} + kEachByte, load_words(bytes + 4 * i, lanes), sums);
  });
  return sum_of(sums);
}

float sum_of_bfloat16(const std::byte* values, int64_t count) {
  F32 sums{};
  vectorize<kLanes>(count, [&](int64_t i, auto lanes) {
    sums += load(reinterpret_cast<const BFloat16*>(values) + i, lanes);
  });
  return sum_of(sums);
}

float power_of_two(int biased_exponent) { return std::bit_cast<float>(biased_exponent << 23); }

}  // namespace

CodeRows::CodeRows(const QuantizedLinearParams& params, const Multiplier& multiplier, int64_t rows,
                   int64_t span, int zero, Scratch& scratch)
    : params_(params),
      operand_(multiplier.left),
      each_(rows_each(params, operand_)),
      rows_(rows * each_),
      span_(span),
      zero_(zero),
      stride_(left_stride_for(multiplier, params.weight.depth)),
      data_(scratch.take<std::byte>((rows_ + kRowPadding) * stride_)),
      spans_(scratch.take<SpanRow>(ceil_div(params.weight.depth, span) * rows_)) {}

template <class T>
void CodeRows::split(int64_t row, const T* values) const {
  const int64_t depth = params_.weight.depth;
  const int64_t stride = stride_;
  SpanRow* spans = spans_at(row, 0);
  for (int64_t first = 0; first < depth; first += span_, spans += rows_) {
    const int64_t count = std::min(span_, depth - first);
    I32 largest{};  // As bits, so that NaN wins.
    vectorize<kLanes>(count, [&](int64_t i, auto lanes) {
      const auto size = I32(abs(load(values + first + i, lanes)));
      largest = size > largest ? size : largest;
    });
    const int exponent = std::max(max_of(largest) >> 23, kLowestExponent);
    const float inverse = power_of_two(254 + kFractionBits - exponent);

    std::byte* const digits = at(row, first);
    I32 sums[kDigits] = {};
    vectorize<kLanes>(round_up(count, 16), [&](int64_t i, auto /*lanes*/) {
      const F32 own =
          i + kLanes <= count
              ? load(values + first + i)
              : load(values + first + i, Tail{static_cast<int>(std::max<int64_t>(count - i, 0))});
      I32 rest = round_to_integers(own * inverse);
      TILEWRIGHT_UNROLL
      for (int digit = 0; digit < kDigits; ++digit) {
        const I32 low = rest << 24 >> 24;
        store_bytes(digits + digit * stride + i, rest & 255, Full{});
        sums[digit] += low;
        rest = (rest >> 8) - (low >> 8);
      }
    });
    for (int digit = 0; digit < kDigits; ++digit) {
      const float unit = power_of_two(exponent - kFractionBits + 8 * digit);
      spans[digit] = span_row(sum_of(sums[digit]),
                              exponent == 255 ? std::numeric_limits<float>::quiet_NaN() : unit);
    }
  }
}

void CodeRows::copy(int64_t row, const std::byte* values, int64_t source) const {
  const DType dtype = params_.x.dtype();
  if (each_ == kDigits) {
    return visit_float(dtype, [&]<class T>() { split(row, reinterpret_cast<const T*>(values)); });
  }
  const int64_t depth = params_.weight.depth;
  copy_operand(at(row, 0), operand_, values, dtype, depth, round_up(depth, kDepthPadding));
  const RowScales& scales = params_.x_scales;
  SpanRow* own = spans_at(row, 0);
  for (int64_t first = 0; first < depth; first += span_, own += rows_) {
    const int64_t count = std::min(span_, depth - first);
    const float scale = scales.group_size > 0 ? scales.at(source, first / scales.group_size) : 1.0F;
    if (dtype == DType::kInt8) {
      *own = span_row(sum_of_bytes(at(row, first), count), scale);
    } else if (params_.weight.is_integer()) {
      *own = span_row(sum_of_bfloat16(at(row, first), count), scale);
    } else {
      *own = {.scale = scale};
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
