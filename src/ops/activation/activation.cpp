#include "tilewright/activation.h"

#include <cmath>

#include "ops/activation/params.h"
#include "ops/launch.h"

namespace tilewright {

int64_t check_activation(const Checks& checks, const ActivationOptions& options, const char* source,
                         int64_t width) {
  const bool gated = options.gate != Gate::kNone;
  if (options.activation == Activation::kSwigluOai) {
    checks.require(gated, "gate", "be halves or interleaved for swiglu_oai", "none");
    checks.require(std::isfinite(options.alpha), "alpha", "be finite", options.alpha);
    checks.require(options.limit >= 0, "limit", "be 0 or more", options.limit);
  }
  checks.require(!gated || width % 2 == 0, source, "give an even number of channels to a gate",
                 width);
  return gated ? width / 2 : width;
}

void activate(const Tensor& out, const Tensor& x, const ActivationOptions& options) {
  Checks checks(ActivateParams::kName);
  checks.input("x", x).floating().dense();
  const int64_t width = check_activation(checks, options, "x", x.size(-1));
  checks.output("out", out).dtype(x.dtype).shape_with_width(x, width).dense();
  const Device device = checks.finish({{out, x}});
  if (out.numel() == 0) return;
  launch(device,
         ActivateParams{.out = Rows(out), .x = Rows(x), .width = width, .options = options});
}

}  // namespace tilewright
