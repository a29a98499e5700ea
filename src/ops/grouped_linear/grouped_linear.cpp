#include "tilewright/grouped_linear.h"

#include "ops/grouped_linear/stack_checks.h"
#include "ops/launch.h"
#include "ops/quantized_linear/product_checks.h"

namespace tilewright {
namespace {

/// `[adapters, channels, depth]` floats.
StackedProduct adapter_stack(const Tensor& stack, float scale) {
  const int64_t size = size_of(stack.dtype);
  const WeightView weight{.channels = stack.size(1),
                          .depth = stack.size(2),
                          .format = WeightFormat::kRows,
                          .code = WeightCode::kFloat,
                          .float_dtype = stack.dtype,
                          .codes = {.data = static_cast<std::byte*>(stack.data),
                                    .stride = stack.stride(1) * size,
                                    .width = stack.size(2) * size},
                          .group_size = std::max<int64_t>(stack.size(2), 1),
                          .group_count = 1,
                          .unit = 1.0F};
  return {
      .first = {.epilogue = {.width = weight.channels}, .weight = weight, .product_scale = scale},
      .steps = {.codes = matrix_step(stack)}};
}

}  // namespace

void grouped_linear(const Tensor& out, const Tensor& x, const QuantizedWeight& weight,
                    const RowGroups& groups, const GroupedLinearOptions& options) {
  constexpr const char* kName = GroupedLinearParams::kName;
  Checks checks(kName);
  check_x(checks, x, weight);
  Checks(kName).output("out", out).dense();
  const int64_t channels = out.size(-1) * (options.activation.gate == Gate::kNone ? 1 : 2);
  Epilogue epilogue =
      check_epilogue(checks, out, out, channels, {}, options.activation, options.residual);
  StackChecks stack(checks, {}, weight, options.bias, options.weight_sums);
  GroupedLinearParams params{.product = stack.check({channels, x.size(-1)}),
                             .row_weights = Rows::elements_of(options.row_weights)};
  QuantizedLinearParams& first = params.product.first;
  epilogue.bias = first.epilogue.bias;
  epilogue.residual_scale = options.residual_scale;
  first.epilogue = epilogue;
  first.x = Rows(x);
  first.x_scales =
      check_x_scales(checks, kName, x, options.x_scales, options.x_group_size, first.weight);
  first.product_scale = options.product_scale;
  stack.check_weight_sums(params.product);

  const int64_t rows = epilogue.out.count();
  params.groups = check_row_groups(checks, groups, stack.matrices(), rows, first.x.count());
  checks.optional_input("row_weights", options.row_weights).floating();
  if (options.row_weights && options.row_weights.numel() != rows) {
    checks.fail("row_weights", text("have ", rows, " elements"),
                "shape " + shape_text(options.row_weights));
  }
  const Device device = checks.finish({{out, options.residual}});
  check_indices(checks, device, params.product, stack.matrices());
  check_indices(checks, device, groups.ids, params.groups, rows);
  if (out.numel() > 0) launch(device, params);
}

void add_lora(const Tensor& out, const Tensor& x, const Tensor& shrink, const Tensor& expand,
              const RowGroups& groups, float scale) {
  Checks checks(AddLoraParams::kName);
  const Argument x_argument = checks.input("x", x).floating().dense();
  if (x.device.kind == DeviceKind::kCuda) x_argument.dtype({DType::kBFloat16, DType::kFloat16});
  checks.output("out", out).floating().dense();
  checks.input("shrink", shrink).dtype(x.dtype).shape({kAnySize, kAnySize, x.size(-1)}).dense();
  checks.input("expand", expand)
      .dtype(x.dtype)
      .shape({shrink.size(0), out.size(-1), shrink.size(1)})
      .dense();
  AddLoraParams params{.shrink = adapter_stack(shrink, scale),
                       .expand = adapter_stack(expand, 1.0F)};
  params.shrink.first.x = Rows(x);
  Epilogue& epilogue = params.expand.first.epilogue;
  epilogue.residual = epilogue.out = Rows(out);
  const int64_t rows = epilogue.out.count();
  params.groups =
      check_row_groups(checks, groups, shrink.size(0), rows, params.shrink.first.x.count());
  const Device device = checks.finish();
  check_indices(checks, device, groups.ids, params.groups, rows);
  if (expand.numel() > 0 && rows > 0) launch(device, params);
}

}  // namespace tilewright
