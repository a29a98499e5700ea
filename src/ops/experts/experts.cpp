#include "tilewright/experts.h"

#include "ops/activation/params.h"
#include "ops/experts/params.h"
#include "ops/grouped_linear/stack_checks.h"
#include "ops/launch.h"
#include "ops/quantized_linear/product_checks.h"

namespace tilewright {
namespace {

constexpr StackNames kUp = {.prefix = "up_",
                            .codes = "up_codes",
                            .scales = "up_scales",
                            .zeros = "up_zeros",
                            .global_scale = "up_global_scale",
                            .bias = "up_bias"};
constexpr StackNames kDown = {.prefix = "down_",
                              .codes = "down_codes",
                              .scales = "down_scales",
                              .zeros = "down_zeros",
                              .global_scale = "down_global_scale",
                              .bias = "down_bias"};

QuantizedWeight weight_of(const ExpertProjection& projection, const ExpertsOptions& options) {
  return {.codes = projection.codes,
          .scales = projection.scales,
          .zeros = projection.zeros,
          .format = options.format,
          .code = options.code,
          .group_size = options.group_size,
          .channels_per_scale = options.channels_per_scale,
          .zero = options.zero,
          .global_scale = projection.global_scale};
}

void check_x_code(const Checks& checks, const MixExpertsParams& params) {
  const int64_t size = params.x_group_size;
  checks.require(size >= 0 && size % kRunInputs == 0, "x_group_size", "be 0 or a multiple of 32",
                 size);
  if (params.x_code == InputCode::kNone) {
    return checks.require(size == 0, "x_group_size", "be left out without an `x_code`", size);
  }
  const DType dtype = params.x_code == InputCode::kInt8 ? DType::kInt8 : DType::kFloat8E4M3;
  for (const StackedProduct* product : {&params.up, &params.down}) {
    check_operand(checks, MixExpertsParams::kName, "x_code", dtype, product->first.weight);
  }
}

}  // namespace

void mix_experts(const Tensor& out, const Tensor& x, const Tensor& ids, const Tensor& route_weights,
                 const ExpertProjection& up, const ExpertProjection& down,
                 const ExpertsOptions& options) {
  Checks checks(MixExpertsParams::kName);
  const QuantizedWeight up_weight = weight_of(up, options);
  const QuantizedWeight down_weight = weight_of(down, options);
  check_x(checks, x, up_weight).floating().shape({kAnySize, kAnySize});
  const int64_t tokens = x.size(0);
  const int64_t width = x.size(1);
  checks.output("out", out).floating().shape({tokens, width}).dense();
  checks.optional_input("residual", options.residual).floating().shape({tokens, width}).dense();
  checks.input("ids", ids).integer().shape({tokens, kAnySize});
  checks.optional_input("route_weights", route_weights).floating().shape({tokens, ids.size(1)});
  checks.require(options.first_expert >= -1, "first_expert", "be 0 or more, or -1",
                 options.first_expert);

  const Tensor none;
  StackChecks ups(checks, kUp, up_weight, up.bias, none);
  const int64_t inner = check_activation(checks, options.activation, kUp.codes, ups.channels());
  const Argument down_argument(checks, kDown.codes, down.codes);
  down_argument.shape({ups.matrices(), kAnySize, kAnySize});
  StackChecks downs(checks, kDown, down_weight, down.bias, none);
  MixExpertsParams params{.out = Rows(out),
                          .x = Rows(x),
                          .residual = Rows(options.residual),
                          .ids = IntegerGrid(ids),
                          .route_weights = Rows::elements_of(route_weights),
                          .routes = ids.size(1),
                          .experts = ups.matrices(),
                          .first_expert = options.first_expert,
                          .up = ups.check({ups.channels(), width}),
                          .down = downs.check({width, inner}),
                          .x_code = options.x_code,
                          .x_group_size = options.x_group_size,
                          .weighs_inputs = options.weighs_inputs};
  if (options.code == WeightCode::kFloat) down_argument.dtype(up.codes.dtype);
  checks.require(inner > 0, kUp.codes, "have a channel", "none");
  params.up.first.epilogue.width = inner;
  params.up.first.epilogue.activation = options.activation;
  check_x_code(checks, params);
  const Device device = checks.finish({{out, x}, {out, options.residual}});
  if (device.kind == DeviceKind::kCpu && options.first_expert < 0) {
    checks.below("ids", ids, params.experts);
  }
  if (out.numel() > 0) launch(device, params);
}

}  // namespace tilewright
