#pragma once

#include "core/checks.h"
#include "formats/floats.h"
#include "tilewright/norm.h"

namespace tilewright {

struct RmsNormParams {
  static constexpr const char* kName = "rms_norm";
  Rows out;
  Rows x;
  Rows residual;
  Rows residual_out;
  Rows rstd;
  const void* weight;
  const void* bias;
  int64_t width;
  float eps;
  float weight_offset;
  float residual_scale;

  /// Calls `function.template operator()<T, Out>()` with the types of `x` and `out`.
  template <class Function>
  void visit_types(const Function& function) const {
    visit_float(out.dtype(), [&]<class Out>() {
      if (x.dtype() == out.dtype()) return function.template operator()<Out, Out>();
      function.template operator()<float, Out>();
    });
  }
};

/// Declares `x` and the tensors of `options` to `checks`. The result has no `out` yet.
RmsNormParams check_norm(Checks& checks, const Tensor& x, const RmsNormOptions& options);

}  // namespace tilewright
