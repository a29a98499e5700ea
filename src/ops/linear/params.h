#pragma once

#include "core/checks.h"
#include "tilewright/activation.h"

namespace tilewright {

struct PackWeightParams {
  static constexpr const char* kName = "pack_weight";
  Tensor packed;
  Tensor weight;
};

struct GatherPackedRowsParams {
  static constexpr const char* kName = "gather_packed_rows";
  Rows out;
  Tensor packed;
  IntegerGrid indices;
};

/// out = activation(sums + bias) + residual_scale · residual
struct Epilogue {
  Rows out;
  Rows bias;
  Rows residual;
  int64_t width;  ///< Of `out`.
  ActivationOptions activation;
  float residual_scale = 1.0F;
};

/// Declares the epilogue's tensors to `checks`, for a product of `x` with `channels` channels.
Epilogue check_epilogue(Checks& checks, const Tensor& out, const Tensor& x, int64_t channels,
                        const Tensor& bias, const ActivationOptions& activation,
                        const Tensor& residual);

struct LinearParams {
  static constexpr const char* kName = "linear";
  Epilogue epilogue;
  Rows x;
  Tensor weight;
  Layout layout;
};

}  // namespace tilewright
