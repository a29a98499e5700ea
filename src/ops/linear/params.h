#pragma once

#include "core/views.h"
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

struct LinearParams {
  static constexpr const char* kName = "linear";
  Rows out;
  Rows x;
  Tensor weight;
  Layout layout;
  Rows bias;
  Rows residual;
  int64_t width;  ///< Of `out`.
  ActivationOptions activation;
};

}  // namespace tilewright
