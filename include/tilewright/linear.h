#pragma once

#include "tilewright/activation.h"
#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Permutes each `[n, k]` matrix of `weight` `[…, n, k]` into the order that `linear` reads
/// fastest. `packed` is contiguous, with the same shape and dtype.
TILEWRIGHT_API void pack_weight(const Tensor& packed, const Tensor& weight);

/// out[i] = row `indices[i]` of the matrix that was packed into `packed` `[n, k]`. This lets an
/// embedding share its weights with the output layer. A negative index gives zeros.
TILEWRIGHT_API void gather_packed_rows(const Tensor& out, const Tensor& packed,
                                       const Tensor& indices);

struct LinearOptions {
  Tensor bias;  ///< `[n]`, of any float dtype.
  Layout layout = Layout::kRows;
  ActivationOptions activation;
  Tensor residual;  ///< Shaped like `out`, of any float dtype. May be `out`.
};

/// out = activation(x · weightᵀ + bias) + residual, rounded once. x is `[…, k]` and weight
/// `[n, k]`, in one dtype. out is `[…, n]`, or `[…, n/2]` with a gate, of any float dtype.
TILEWRIGHT_API void linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                           const LinearOptions& options = {});

}  // namespace tilewright
