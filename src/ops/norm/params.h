#pragma once

#include "core/views.h"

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
};

}  // namespace tilewright
