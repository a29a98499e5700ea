#include "ops/latent_projection/weights.h"

#include "ops/quantized_linear/stacks.h"

namespace tilewright {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 24;  // Kernels count channels and inputs in ints.
constexpr int64_t kPaddedRows = 16;
constexpr int kInt8Zero = 128;

QuantizedLinearParams product_of(const Checks& checks, const char* name, DType dtype,
                                 WeightFormat format, const ByteRows& codes, int64_t depth,
                                 int64_t channels) {
  checks.require(std::max(depth, channels) <= kMaxSize, name,
                 "have at most 2^24 inputs and channels", std::max(depth, channels));
  const bool is_int8 = dtype == DType::kInt8;
  return {.epilogue = {.width = channels},
          .weight = {.channels = channels,
                     .depth = depth,
                     .format = format,
                     .code = is_int8 ? WeightCode::kInt8 : WeightCode::kFloat,
                     .float_dtype = is_int8 ? DType::kOther : dtype,
                     .codes = codes,
                     .group_size = std::max<int64_t>(depth, 1),
                     .group_count = 1,
                     .zero = is_int8 ? kInt8Zero : 0,
                     .unit = 1.0F},
          .product_scale = 1.0F};
}

ByteRows rows_along(const Tensor& tensor, int dim, int64_t width) {
  return {static_cast<std::byte*>(tensor.data), tensor.stride(dim) * size_of(tensor.dtype), width};
}

}  // namespace

void check_presence(const Checks& checks, const char* name, const Tensor& tensor, bool needed,
                    bool allowed, const char* user) {
  if (needed && !tensor) checks.fail(name, text("be given with ", user), "none");
  if (!allowed && tensor) checks.fail(name, text("be left out without ", user), "a tensor");
}

HeadLinearParams check_head_weight(Checks& checks, const char* name, const Tensor& weight,
                                   DType dtype, int64_t heads, int64_t depth, int64_t channels) {
  const Argument argument = checks.input(name, weight).dtype(dtype);
  const int64_t size = size_of(dtype);
  WeightFormat format = WeightFormat::kColumns;
  ByteRows codes = rows_along(weight, 1, channels * size);
  if (weight.rank == 4) {
    constexpr int64_t kColumns = kStripBytes / 2;
    argument.dtype({DType::kBFloat16, DType::kFloat16})
        .shape({heads, ceil_div(channels, kColumns), std::max(weight.size(2), depth), kColumns})
        .dense(2);
    format = kColumnStrips;
    codes.width = depth * kStripBytes;
  } else if (argument.shape({heads, depth, channels});
             weight.stride(1) == 1 && weight.stride(2) != 1) {
    format = WeightFormat::kRows;
    codes = rows_along(weight, 2, depth * size);
  } else {
    argument.dense();
  }
  return {.product = {.first = product_of(checks, name, dtype, format, codes, depth, channels),
                      .steps = {.codes = matrix_step(weight)}},
          .heads = heads};
}

Projection check_projection(Checks& checks, const ProjectionNames& names, const Tensor& weight,
                            const ProjectionCodes& codes, DType dtype, int64_t depth,
                            int64_t channels) {
  const Argument argument = checks.input(names.weight, weight).dtype({dtype, DType::kInt8});
  const int64_t columns = kStripBytes / size_of(weight.dtype);
  argument.shape({ceil_div(depth, columns), round_up(channels, kPaddedRows), columns}).dense(2);
  checks.optional_input(names.scales, codes.scales).floating().shape({channels});
  checks.optional_input(names.bias, codes.bias).dtype(DType::kInt32).shape({channels}).dense();
  checks.optional_input(names.x_scale, codes.x_scale).floating().shape({1});
  checks.optional_input(names.x_offset, codes.x_offset).dtype(DType::kInt8).shape({1});
  const bool is_int8 = weight.dtype == DType::kInt8;
  check_presence(checks, names.scales, codes.scales, is_int8, is_int8, "an int8 weight");
  check_presence(checks, names.bias, codes.bias, false, is_int8, "an int8 weight");
  check_presence(checks, names.x_scale, codes.x_scale, false, is_int8, "an int8 weight");
  check_presence(checks, names.x_offset, codes.x_offset, false, static_cast<bool>(codes.x_scale),
                 "a scale of x");
  // A longer sum could overflow an i32.
  checks.require(!is_int8 || depth <= 65536, names.weight, "have at most 65536 int8 inputs", depth);

  QuantizedLinearParams product =
      product_of(checks, names.weight, weight.dtype, kRowStrips,
                 rows_along(weight, 0, channels * kStripBytes), depth, channels);
  if (!is_int8) return {product};
  const ByteRows scales = rows_along(codes.scales, 0, 0);
  product.weight.scales = {.data = scales.data,
                           .tile_stride = GroupTable::kTile * scales.stride,
                           .channel_stride = scales.stride,
                           .dtype = codes.scales.dtype};
  product.weight_sums = List::elements_of(codes.bias);
  return {product,
          {.scales = Floats(codes.x_scale),
           .rounds_to_half = static_cast<bool>(codes.x_scale),
           .offset = static_cast<const std::int8_t*>(codes.x_offset.data)}};
}

}  // namespace tilewright
