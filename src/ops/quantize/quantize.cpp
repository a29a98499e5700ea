#include "tilewright/quantize.h"

#include <cmath>

#include "ops/activation/params.h"
#include "ops/launch.h"
#include "ops/quantize/checks.h"
#include "ops/quantize/code_range.h"

namespace tilewright {
namespace {

GroupValues view_of(const Tensor& tensor) {
  if (!tensor) return {};
  const auto stride = [&](int dim) {
    return dim < tensor.rank && tensor.size(dim) > 1 ? tensor.stride(dim) * size_of(tensor.dtype)
                                                     : 0;
  };
  return {static_cast<std::byte*>(tensor.data), stride(0), stride(1), tensor.dtype};
}

/// Checks the scales and zeros of `codes`, which has `width` of them in a row.
Codes check_groups(Checks& checks, const Tensor& codes, int64_t width, const Tensor& scales,
                   const QuantizeOptions& options) {
  const Tensor& zeros = options.zeros;
  const Argument scales_argument =
      options.is_static ? checks.input("scales", scales) : checks.output("scales", scales);
  const Argument zeros_argument = options.is_static ? checks.optional_input("zeros", zeros)
                                                    : checks.optional_output("zeros", zeros);
  Codes view{
      .rows = Rows(codes), .scales = view_of(scales), .zeros = view_of(zeros), .width = width};
  scales_argument.floating();
  checks.require(!zeros || !is_float8(codes.dtype), "zeros", "be left out for fp8", "a tensor");
  zeros_argument.dtype(view.is_4_bit() ? DType::kUInt8 : DType::kInt32);
  const int64_t rows = view.rows.count();
  if (scales.numel() != 1) {
    scales.rank == 1 ? scales_argument.shape({rows}) : scales_argument.shape({rows, kAnySize});
  }
  if (scales.numel() != 1 || zeros.numel() != 1) {
    zeros_argument.shape(std::span(scales.shape).first(scales.rank));
  }

  view.group_count = scales.rank == 2 ? scales.size(1) : 1;
  checks.require(options.group_size >= 0, "group_size", "be 0 or more", options.group_size);
  view.group_size = options.group_size > 0
                        ? std::min(options.group_size, width)
                        : ceil_div(width, std::max<int64_t>(view.group_count, 1));
  if (width > 0 && ceil_div(width, view.group_size) != view.group_count) {
    checks.fail("scales",
                text("have ", ceil_div(width, view.group_size), " columns for ", width,
                     " values in groups of ", view.group_size),
                "shape " + shape_text(scales));
  }
  checks.require(!view.is_4_bit() || view.group_count <= 1 || view.group_size % 2 == 0,
                 "group_size", "be even for 4-bit codes", view.group_size);
  return view;
}

}  // namespace

Quantizer check_quantizer(Checks& checks, const Tensor& out, const Tensor& x, int64_t width,
                          const Tensor& scales, const QuantizeOptions& options) {
  checks.output("out", out)
      .dtype({DType::kInt8, DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kUInt8})
      .shape_with_width(x, out.dtype == DType::kUInt8 ? ceil_div(width, 2) : width)
      .dense();
  const Codes codes = check_groups(checks, out, width, scales, options);
  const bool shared = scales.numel() == 1 && codes.rows.count() != 1;
  const Scaling dynamic = shared ? Scaling::kPerTensor : Scaling::kPerGroup;
  const Scaling scaling = options.is_static ? Scaling::kStatic : dynamic;

  const bool has_amax = !options.is_static && !options.zeros;
  checks.optional_input("max_amax", options.max_amax).dtype(DType::kFloat32);
  checks.require(!options.max_amax || options.max_amax.numel() == 1, "max_amax", "have one element",
                 options.max_amax.numel());
  checks.require(has_amax || !options.max_amax, "max_amax",
                 "be left out with static scales or `zeros`", "a tensor");
  checks.require(options.min_amax >= 0 && std::isfinite(options.min_amax), "min_amax",
                 "be finite and 0 or more", options.min_amax);
  checks.require(has_amax || options.min_amax == 0, "min_amax",
                 "be 0 with static scales or `zeros`", options.min_amax);
  checks.require(options.formula != Formula::kRatio ||
                     (has_amax && !shared && scales.dtype == DType::kFloat32),
                 "formula",
                 "be reciprocal or divide, except for dynamic f32 scales of rows without `zeros`",
                 "ratio");
  const auto [lowest, highest] = code_range(out.dtype);
  return {.out = codes,
          .scaling = scaling,
          .formula = options.formula,
          .lowest = lowest,
          .highest = highest,
          .min_amax = options.min_amax,
          .max_amax = static_cast<const float*>(options.max_amax.data)};
}

void require_one_pass(const Checks& checks, const Quantizer& quantizer) {
  checks.require(quantizer.scaling != Scaling::kPerTensor || !quantizer.out.rows, "scales",
                 "be static, or have a row for each row of `x`", "one element");
}

void quantize(const Tensor& out, const Tensor& x, const Tensor& scales,
              const QuantizeOptions& options) {
  Checks checks(QuantizeParams::kName);
  checks.input("x", x).floating().dense();
  const Quantizer quantizer = check_quantizer(checks, out, x, x.size(-1), scales, options);
  const Device device = checks.finish();
  if (x.numel() > 0) launch(device, QuantizeParams{.quantizer = quantizer, .x = Rows(x)});
}

void rms_norm_quantize(const Tensor& out, const Tensor& x, const Tensor& scales,
                       const QuantizeOptions& options, const RmsNormOptions& norm) {
  Checks checks(RmsNormQuantizeParams::kName);
  const RmsNormParams first = check_norm(checks, x, norm);
  const Quantizer quantizer = check_quantizer(checks, out, x, first.width, scales, options);
  require_one_pass(checks, quantizer);
  const Device device = checks.finish({{norm.residual_out, norm.residual}});
  if (x.numel() > 0) launch(device, RmsNormQuantizeParams{.quantizer = quantizer, .norm = first});
}

void activate_quantize(const Tensor& out, const Tensor& x, const Tensor& scales,
                       const QuantizeOptions& options, const ActivationOptions& activation) {
  Checks checks(ActivateQuantizeParams::kName);
  checks.input("x", x).floating().dense();
  const int64_t width = check_activation(checks, activation, "x", x.size(-1));
  const Quantizer quantizer = check_quantizer(checks, out, x, width, scales, options);
  require_one_pass(checks, quantizer);
  const Device device = checks.finish();
  if (x.numel() == 0) return;
  launch(device,
         ActivateQuantizeParams{.quantizer = quantizer, .x = Rows(x), .activation = activation});
}

void dequantize(const Tensor& out, const Tensor& codes, const Tensor& scales,
                const DequantizeOptions& options) {
  Checks checks(DequantizeParams::kName);
  checks.input("codes", codes)
      .dtype({DType::kInt8, DType::kFloat8E4M3, DType::kFloat8E5M2})
      .dense();
  const int64_t width = codes.size(-1);
  checks.output("out", out).floating().shape_with_width(codes, width).dense();
  const QuantizeOptions groups{
      .zeros = options.zeros, .is_static = true, .group_size = options.group_size};
  const Codes view = check_groups(checks, codes, width, scales, groups);
  const Device device = checks.finish();
  if (out.numel() > 0) launch(device, DequantizeParams{.out = Rows(out), .codes = view});
}

}  // namespace tilewright
