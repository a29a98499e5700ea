#include "tilewright/quantized_linear.h"

#include <algorithm>

#include "ops/launch.h"
#include "ops/quantized_linear/names.h"
#include "ops/quantized_linear/params.h"
#include "ops/quantized_linear/weight_checks.h"

namespace tilewright {
namespace {

using enum WeightFormat;

/// A longer sum of int8 products could overflow an i32.
constexpr int64_t kMaxIntegerDepth = 65536;

RowScales check_x_scales(Checks& checks, const QuantizedLinearOptions& options, int64_t rows,
                         int64_t depth) {
  const Tensor& scales = options.x_scales;
  const int64_t asked = options.x_group_size;
  const Argument argument = checks.optional_input("x_scales", scales).dtype(DType::kFloat32);
  checks.require(asked >= 0, "x_group_size", "be 0 or more", asked);
  checks.require(scales || asked == 0, "x_group_size", "be left out without `x_scales`", asked);
  if (!scales) return {};
  const bool shared = scales.numel() == 1;
  if (!shared) scales.rank == 1 ? argument.shape({rows}) : argument.shape({rows, kAnySize});
  const int64_t groups = shared || scales.rank == 1 ? 1 : scales.size(1);
  RowScales view{.data = static_cast<const float*>(scales.data),
                 .row_stride = shared ? 0 : scales.stride(0)};
  if (depth == 0) return view;
  checks.require(asked > 0 || (groups > 0 && depth % groups == 0), "x_scales",
                 "have groups that divide x evenly, or an `x_group_size`", groups);
  const int64_t size = asked > 0 ? std::min(asked, depth) : depth / groups;
  if (ceil_div(depth, size) != groups) {
    checks.fail("x_group_size", text("cut ", depth, " inputs into ", groups, " groups"),
                text(asked));
  }
  if (groups == 1) return view;
  checks.require(size % kRunInputs == 0, "x_scales", "have groups of a multiple of 32 inputs",
                 size);
  view.group_stride = scales.stride(1);
  view.group_size = size;
  return view;
}

void check_quantized_x(Checks& checks, const Tensor& x, const QuantizedLinearOptions& options,
                       QuantizedLinearParams& params) {
  const WeightView& weight = params.weight;
  const bool integer = x.dtype == DType::kInt8;
  const bool float8 = x.dtype == DType::kFloat8E4M3;
  if (integer ? !weight.is_integer() : float8 && weight.code != WeightCode::kE4M3) {
    throw TypeError(text(
        QuantizedLinearParams::kName, ": `x` must be a float or match the codes, got ",
        integer ? "int8" : "e4m3", " for ", name_of(weight.code), " in ", name_of(weight.format)));
  }
  checks.require(!integer || weight.depth <= kMaxIntegerDepth, "x",
                 "have at most 65536 int8 inputs", weight.depth);
  checks.require(integer || float8 || !options.x_scales, "x_scales", "be left out for a float x",
                 "a tensor");
  const int64_t rows = params.x.count();
  params.x_scales = check_x_scales(checks, options, rows, weight.depth);
  checks.require(params.x_scales.group_size == 0 || !weight.order, "x_scales",
                 "have one group if there is an `order`", "more");

  const Tensor& zeros = options.x_zeros;
  const Tensor& sums = options.weight_sums;
  checks.optional_input("weight_sums", sums)
      .dtype({DType::kInt32, DType::kFloat32})
      .shape({weight.channels})
      .dense();
  const Argument zeros_argument = checks.optional_input("x_zeros", zeros).dtype(DType::kInt32);
  if (zeros.numel() != 1) {
    zeros.rank == 2 ? zeros_argument.shape({rows, 1}) : zeros_argument.shape({rows});
  }
  checks.require(sums || !zeros, "weight_sums", "come with `x_zeros`", "none");
  checks.require(!sums || (integer && !weight.is_grouped() && !weight.zeros && !weight.offsets &&
                           params.x_scales.group_size == 0),
                 "weight_sums",
                 "be left out unless x is int8, with one group and no zeros or offsets",
                 "a tensor");
  checks.require(!sums || sums.dtype != DType::kInt32 || weight.code != WeightCode::kE2M1,
                 "weight_sums", "be float32 for e2m1, whose codes are not whole numbers", "int32");
  params.weight_sums = List::elements_of(sums);
  if (zeros) {
    const int64_t stride = zeros.numel() == 1 ? 0 : zeros.stride(0) * size_of(zeros.dtype);
    params.x_zeros = Integers(List(static_cast<std::byte*>(zeros.data), zeros.dtype, rows, stride));
  }
}

}  // namespace

void quantized_linear(const Tensor& out, const Tensor& x, const QuantizedWeight& weight,
                      const QuantizedLinearOptions& options) {
  Checks checks(QuantizedLinearParams::kName);
  const Argument x_argument = checks.input("x", x).dense();
  x_argument.dtype(
      {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kInt8, DType::kFloat8E4M3});
  if (x.device.kind == DeviceKind::kCuda) {
    x_argument.dtype({DType::kBFloat16, DType::kFloat16, DType::kInt8, DType::kFloat8E4M3});
  }
  const int64_t width = out.rank > 0 ? out.size(-1) : 0;
  const int64_t channels = options.activation.gate == Gate::kNone ? width : 2 * width;
  QuantizedLinearParams params{.epilogue = check_epilogue(checks, out, x, channels, options.bias,
                                                          options.activation, options.residual),
                               .x = Rows(x),
                               .weight = check_weight(checks, weight, {channels, x.size(-1)}),
                               .product_scale = options.product_scale};
  params.epilogue.residual_scale = options.residual_scale;
  check_group_size(checks, params.weight);
  check_quantized_x(checks, x, options, params);
  const Device device = checks.finish({{out, options.residual}});
  check_indices(checks, device, params.weight);
  if (out.numel() > 0) launch(device, params);
}

void dequantize_weight(const Tensor& out, const QuantizedWeight& weight) {
  Checks checks(DequantizeWeightParams::kName);
  const Argument argument = checks.output("out", out).floating().shape({kAnySize, kAnySize});
  if (out.stride(0) != 1) argument.dense();
  checks.require(!weight.order, "order", "be left out", "a tensor");
  const WeightView view = check_weight(checks, weight, {out.size(0), out.size(1)});
  check_group_size(checks, view);
  const Device device = checks.finish();
  check_indices(checks, device, view);
  if (out.numel() > 0) launch(device, DequantizeWeightParams{.out = out, .weight = view});
}

void repack_weight(const Tensor& out, const QuantizedWeight& weight, const RepackOptions& options) {
  Checks checks(RepackWeightParams::kName);
  const WeightFormat from = weight.format;
  const WeightFormat to = options.out_format;
  checks.require(from != kPacked && from <= kMarlin, "format",
                 "be rows, columns, gptq, awq, wna16 or marlin", name_of(from));
  checks.require(to == kRows || to == kPacked || to == kGptq || to == kMarlin, "out_format",
                 "be rows, packed, gptq or marlin", name_of(to));
  checks.require(!is_ggml(weight.code), "code", "not be one of ggml's", name_of(weight.code));
  const auto left_out = [&](const char* name, bool absent) {
    checks.require(absent, name, "be left out, as it needs no repacking", "a value");
  };
  left_out("zero", weight.zero == -1);
  left_out("offsets", !weight.offsets);
  left_out("groups", !weight.groups);
  left_out("global_scale", !weight.global_scale);
  const Argument argument = checks.output("out", out).shape({kAnySize, kAnySize});
  Checks(RepackWeightParams::kName).input("codes", weight.codes).shape({kAnySize, kAnySize});

  // Either side may have padded its last word.
  WeightShape shape = capacity_of(weight.codes, from, weight.code);
  shape.depth = weight.order ? weight.order.numel()
                             : std::min(shape.depth, capacity_of(out, to, weight.code).depth);
  RepackWeightParams params{.out_format = to, .weight = check_weight(checks, weight, shape)};
  params.out = check_codes(checks, argument, "out", out, to, weight.code, shape);
  checks.require(!options.scales_out == !weight.scales, "scales_out", "come with `scales`",
                 "one of them");
  checks.require(!options.zeros_out == !weight.zeros, "zeros_out", "come with `zeros`",
                 "one of them");
  checks.require(!weight.zeros || weight.code != WeightCode::kUInt8 || params.weight.zero == 0,
                 "zeros", "fit in uint8", "8-bit GPTQ zeros, which reach 256");
  const auto tiles = [&](const char* name, const Tensor& tensor, DType dtype) {
    return check_tiles(checks.optional_output(name, tensor).dtype(dtype), tensor, shape.channels,
                       params.weight.group_count);
  };
  params.scales_out = tiles("scales_out", options.scales_out, weight.scales.dtype);
  params.zeros_out = tiles("zeros_out", options.zeros_out, DType::kUInt8);
  const Device device = checks.finish();
  check_indices(checks, device, params.weight);
  if (out.numel() > 0) launch(device, params);
}

}  // namespace tilewright
