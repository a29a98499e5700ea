#include "tilewright/norm.h"

#include <cmath>

#include "core/checks.h"
#include "ops/launch.h"
#include "ops/norm/params.h"

namespace tilewright {

RmsNormParams check_norm(Checks& checks, const Tensor& x, const RmsNormOptions& options) {
  checks.input("x", x).floating().dense();
  const int64_t width = x.size(-1);
  checks.require(width > 0, "x", "have at least one channel", width);
  checks.optional_input("weight", options.weight).dtype(x.dtype).shape({width}).dense();
  checks.optional_input("bias", options.bias).dtype(x.dtype).shape({width}).dense();
  checks.optional_input("residual", options.residual).like(x).dense();
  checks.optional_output("residual_out", options.residual_out).like(x).dense();
  const Argument rstd = checks.optional_output("rstd", options.rstd).dtype(DType::kFloat32);
  if (options.rstd.rank == x.rank) {
    rstd.shape_with_width(x, 1);
  } else {
    rstd.shape(std::span(x.shape).first(x.rank - 1));
  }
  checks.require(options.eps >= 0, "eps", "be 0 or more", options.eps);
  checks.require(std::isfinite(options.weight_offset), "weight_offset", "be finite",
                 options.weight_offset);
  checks.require(std::isfinite(options.residual_scale), "residual_scale", "be finite",
                 options.residual_scale);
  checks.require(options.residual || !options.residual_out, "residual_out",
                 "come with a `residual`", "none");
  return {.x = Rows(x),
          .residual = Rows(options.residual),
          .residual_out = Rows(options.residual_out),
          .rstd = Rows(options.rstd, options.rstd.rank),
          .weight = options.weight.data,
          .bias = options.bias.data,
          .width = width,
          .eps = options.eps,
          .weight_offset = options.weight_offset,
          .residual_scale = options.residual_scale};
}

void rms_norm(const Tensor& out, const Tensor& x, const RmsNormOptions& options) {
  Checks checks(RmsNormParams::kName);
  RmsNormParams params = check_norm(checks, x, options);
  const Argument written = checks.output("out", out).shape_with_width(x, params.width).dense();
  x.dtype == DType::kFloat32 ? written.floating() : written.dtype(x.dtype);
  checks.require(out.dtype == x.dtype || options.residual_out || !options.residual, "residual",
                 "come with a `residual_out` if `out` is narrower than `x`", "none");
  const Device device = checks.finish({{out, x}, {options.residual_out, options.residual}});
  params.out = Rows(out);
  if (x.numel() > 0) launch(device, params);
}

}  // namespace tilewright
