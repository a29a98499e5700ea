// Products in which each row has its own matrix, from a stack: experts, and LoRA adapters.
//
// A stack is a `QuantizedWeight` whose tensors all have one more dimension in front. With
// `WeightCode::kFloat` the codes are the weights themselves. docs/experts.md has examples.
#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/quantized_linear.h"

namespace tilewright {

/// Which matrix each row of the result takes. A row with a negative id, or in no segment, is left
/// as it is. All four are int32 or int64.
struct RowGroups {
  /// Alone: `[tokens]` or `[tokens, routes]`, a matrix for each row. With `ends` or `counts`: one
  /// for each segment, by default its own number.
  Tensor ids;
  Tensor ends;    ///< `[segments]`: where each of consecutive segments of rows ends.
  Tensor counts;  ///< `[segments]`: their lengths, instead.
  Tensor starts;  ///< With `counts`: where each starts, in any order. They must not overlap.
  bool stops_at_empty = false;  ///< Whether the first count of 0 or less ends the segments.
};

struct GroupedLinearOptions {
  Tensor bias;      ///< `[matrices, n]`, of any float dtype.
  Tensor x_scales;  ///< These two are as for `quantized_linear`.
  std::int64_t x_group_size = 0;
  /// f32 `[matrices, n]`: what each sum of an int8 x loses, before `x_scales`.
  Tensor weight_sums;
  float product_scale = 1.0F;
  ActivationOptions activation;
  Tensor row_weights;  ///< A float for each row of `out`.
  Tensor residual;     ///< Shaped like `out`, of any float dtype. May be `out`.
  float residual_scale = 1.0F;
};

/// out[i] = row_weights[i] · activation(product_scale · x[i] · weight[id]ᵀ + bias[id])
///          + residual_scale · residual[i]
///
/// out is `[…, n]`, or `[…, n/2]` with a gate. x has as many rows, or with `[tokens, routes]` ids
/// one for each token. Float weights take an x of their dtype, or f32.
TILEWRIGHT_API void grouped_linear(const Tensor& out, const Tensor& x,
                                   const QuantizedWeight& weight, const RowGroups& groups,
                                   const GroupedLinearOptions& options = {});

/// out[i] += scale · (x[i] · shrink[id]ᵀ) · expand[id]ᵀ, for shrink `[adapters, rank, k]` and
/// expand `[adapters, n, rank]` in x's dtype. The scaled inner product is rounded to that dtype.
TILEWRIGHT_API void add_lora(const Tensor& out, const Tensor& x, const Tensor& shrink,
                             const Tensor& expand, const RowGroups& groups, float scale = 1.0F);

}  // namespace tilewright
