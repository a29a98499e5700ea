#include "tilewright/linear.h"

#include "core/checks.h"
#include "ops/activation/params.h"
#include "ops/launch.h"
#include "ops/linear/params.h"

namespace tilewright {

void pack_weight(const Tensor& packed, const Tensor& weight) {
  Checks checks(PackWeightParams::kName);
  checks.input("weight", weight).floating().min_rank(2).dense();
  checks.output("packed", packed).like(weight).dense(2);
  const Device device = checks.finish();
  if (weight.numel() > 0) launch(device, PackWeightParams{.packed = packed, .weight = weight});
}

void gather_packed_rows(const Tensor& out, const Tensor& packed, const Tensor& indices) {
  Checks checks(GatherPackedRowsParams::kName);
  checks.input("packed", packed).floating().shape({kAnySize, kAnySize}).dense(2);
  const Argument out_argument = checks.output("out", out).dtype(packed.dtype).dense();
  out_argument.shape_with_width(out, packed.size(1));
  checks.input("indices", indices).integer().shape(std::span(out.shape).first(out.rank - 1));
  const Device device = checks.finish();
  const GatherPackedRowsParams params{
      .out = Rows(out), .packed = packed, .indices = IntegerGrid(indices)};
  if (device.kind == DeviceKind::kCpu) checks.below("indices", indices, packed.size(0));
  if (out.numel() > 0) launch(device, params);
}

Epilogue check_epilogue(Checks& checks, const Tensor& out, const Tensor& x, int64_t channels,
                        const Tensor& bias, const ActivationOptions& activation,
                        const Tensor& residual) {
  const int64_t width = check_activation(checks, activation, "weight", channels);
  checks.output("out", out).floating().shape_with_width(x, width).dense();
  checks.optional_input("bias", bias).floating().shape({channels}).dense();
  checks.optional_input("residual", residual).floating().shape_with_width(x, width).dense();
  return {.out = Rows(out),
          .bias = Rows(bias),
          .residual = Rows(residual),
          .width = width,
          .activation = activation};
}

void linear(const Tensor& out, const Tensor& x, const Tensor& weight,
            const LinearOptions& options) {
  Checks checks(LinearParams::kName);
  checks.input("x", x).floating().dense();
  checks.input("weight", weight)
      .dtype(x.dtype)
      .shape({kAnySize, x.size(-1)})
      .dense(options.layout == Layout::kPacked ? 2 : 1);
  const Epilogue epilogue = check_epilogue(checks, out, x, weight.size(0), options.bias,
                                           options.activation, options.residual);
  const Device device = checks.finish({{out, options.residual}});
  if (out.numel() == 0) return;
  launch(
      device,
      LinearParams{.epilogue = epilogue, .x = Rows(x), .weight = weight, .layout = options.layout});
}

}  // namespace tilewright
