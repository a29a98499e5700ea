#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/quantized_linear.h"

namespace tilewright {

/// What the input of each projection is quantised to, with dynamic scales.
enum class InputCode : std::uint8_t { kNone, kInt8, kE4M3 };

/// One projection of all experts. Each tensor is as in a `QuantizedWeight`, with the experts as one
/// more dimension in front.
struct ExpertProjection {
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Tensor global_scale;  ///< `[experts]`
  Tensor bias;          ///< `[experts, n]`, of any float dtype.
};

struct ExpertsOptions {
  WeightFormat format = WeightFormat::kRows;  ///< These five describe both projections.
  WeightCode code = WeightCode::kFloat;
  std::int64_t group_size = 0;
  std::int64_t channels_per_scale = 0;
  std::int64_t zero = -1;
  InputCode x_code = InputCode::kNone;
  std::int64_t x_group_size = 0;  ///< The inputs that share a scale, a multiple of 32. 0 is a row.
  ActivationOptions activation = {.activation = Activation::kSilu, .gate = Gate::kHalves};
  bool weighs_inputs = false;  ///< Whether `route_weights` multiply x, and not the results.
  /// For a shard: expert i of the weights has id `first_expert + i`, and any other id adds nothing.
  /// -1 says that all experts are here, so that a larger id is an error.
  std::int64_t first_expert = -1;
  Tensor residual;  ///< Shaped like `out`, of any float dtype. May be `out`.
};

/// out[t] = Σ_j route_weights[t, j] · down[e](activation(up[e](x[t]))) + residual[t], with e =
/// ids[t, j].
///
/// x and out are `[tokens, k]`, and out, of any float dtype, may be x. ids are `[tokens, routes]`,
/// and a negative one adds nothing. Absent `route_weights` are 1. The activation is rounded to x's
/// dtype.
TILEWRIGHT_API void mix_experts(const Tensor& out, const Tensor& x, const Tensor& ids,
                                const Tensor& route_weights, const ExpertProjection& up,
                                const ExpertProjection& down, const ExpertsOptions& options = {});

}  // namespace tilewright
