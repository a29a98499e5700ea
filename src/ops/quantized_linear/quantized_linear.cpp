#include "tilewright/quantized_linear.h"

#include <algorithm>

#include "ops/launch.h"
#include "ops/quantized_linear/names.h"
#include "ops/quantized_linear/product_checks.h"
#include "ops/quantized_linear/stacks.h"
#include "ops/quantized_linear/weight_checks.h"

namespace tilewright {
namespace {

using enum WeightFormat;

WeightView check_quantized_weight(Checks& checks, const QuantizedWeight& weight,
                                  WeightShape shape) {
  checks.require(weight.code != WeightCode::kFloat, "code", "be a quantised one", "float");
  return check_weight(checks, weight, shape);
}

RepackWeightParams check_repack(Checks& checks, const Tensor& out, const QuantizedWeight& weight,
                                const RepackOptions& options) {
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
  checks.require(out.dtype != DType::kFloat32, "out", "be bytes or words", "float32");
  Checks(RepackWeightParams::kName).input("codes", weight.codes).shape({kAnySize, kAnySize});

  // Either side may have padded its last word.
  WeightShape shape = capacity_of(weight.codes, from, weight.code);
  shape.depth = weight.order ? weight.order.numel()
                             : std::min(shape.depth, capacity_of(out, to, weight.code).depth);
  RepackWeightParams params{.out_format = to,
                            .weight = check_quantized_weight(checks, weight, shape)};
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
  check_indices(checks, checks.finish(), params.weight);
  return params;
}

void repack_stack(const Tensor& out, const QuantizedWeight& weight, const RepackOptions& options) {
  Checks checks(RepackWeightParams::kName);
  const int64_t matrices = out.size(0);
  const auto declare = [&](const char* name, const Tensor& stack, bool written) {
    check_stack(checks,
                written ? checks.optional_output(name, stack) : checks.optional_input(name, stack),
                name, stack, matrices);
  };
  declare("out", out, true);
  declare("codes", weight.codes, false);
  declare("scales", weight.scales, false);
  declare("zeros", weight.zeros, false);
  declare("order", weight.order, false);
  declare("scales_out", options.scales_out, true);
  declare("zeros_out", options.zeros_out, true);
  const Device device = checks.finish();
  // Nothing is written until every matrix has passed.
  for (const bool writes : {false, true}) {
    for (int64_t index = 0; index < matrices; ++index) {
      QuantizedWeight own = weight;
      RepackOptions tiles = options;
      for (Tensor* tensor :
           {&own.codes, &own.scales, &own.zeros, &own.order, &tiles.scales_out, &tiles.zeros_out}) {
        *tensor = matrix_of(*tensor, index);
      }
      Checks matrix_checks(checks, "", matrices);
      const RepackWeightParams params =
          check_repack(matrix_checks, matrix_of(out, index), own, tiles);
      if (writes && out.numel() > 0) launch(device, params);
    }
  }
}

}  // namespace

void quantized_linear(const Tensor& out, const Tensor& x, const QuantizedWeight& weight,
                      const QuantizedLinearOptions& options) {
  Checks checks(QuantizedLinearParams::kName);
  check_x(checks, x, weight);
  const int64_t width = out.rank > 0 ? out.size(-1) : 0;
  const int64_t channels = options.activation.gate == Gate::kNone ? width : 2 * width;
  QuantizedLinearParams params{
      .epilogue = check_epilogue(checks, out, x, channels, options.bias, options.activation,
                                 options.residual),
      .x = Rows(x),
      .weight = check_quantized_weight(checks, weight, {channels, x.size(-1)}),
      .product_scale = options.product_scale};
  params.epilogue.residual_scale = options.residual_scale;
  check_group_size(checks, params.weight);
  params.x_scales = check_x_scales(checks, QuantizedLinearParams::kName, x, options.x_scales,
                                   options.x_group_size, params.weight);
  check_x_zeros(checks, options.x_zeros, options.weight_sums, params);
  const Device device = checks.finish({{out, options.residual}});
  check_indices(checks, device, params.weight);
  if (out.numel() > 0) launch(device, params);
}

void dequantize_weight(const Tensor& out, const QuantizedWeight& weight) {
  Checks checks(DequantizeWeightParams::kName);
  const Argument argument = checks.output("out", out).floating().shape({kAnySize, kAnySize});
  if (out.stride(0) != 1) argument.dense();
  checks.require(!weight.order, "order", "be left out", "a tensor");
  const WeightView view = check_quantized_weight(checks, weight, {out.size(0), out.size(1)});
  check_group_size(checks, view);
  const Device device = checks.finish();
  check_indices(checks, device, view);
  if (out.numel() > 0) launch(device, DequantizeWeightParams{.out = out, .weight = view});
}

void repack_weight(const Tensor& out, const QuantizedWeight& weight, const RepackOptions& options) {
  if (out.rank == 3) return repack_stack(out, weight, options);
  Checks checks(RepackWeightParams::kName);
  const RepackWeightParams params = check_repack(checks, out, weight, options);
  if (out.numel() > 0) launch(out.device, params);
}

}  // namespace tilewright
