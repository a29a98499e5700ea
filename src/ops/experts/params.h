#pragma once

#include "ops/grouped_linear/params.h"
#include "tilewright/experts.h"

namespace tilewright {

struct MixExpertsParams {
  static constexpr const char* kName = "mix_experts";
  Rows out;
  Rows x;
  Rows residual;
  IntegerGrid ids;
  Rows route_weights;  ///< Of one float each.
  int64_t routes;      ///< Of a token.
  int64_t experts;
  int64_t first_expert;
  StackedProduct up;  ///< These two have no `x`, `x_scales` or `out`.
  StackedProduct down;
  InputCode x_code;
  int64_t x_group_size;
  bool weighs_inputs;
};

}  // namespace tilewright
