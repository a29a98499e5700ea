#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

enum class Activation : std::uint8_t {
  kIdentity,
  kSilu,       ///< x σ(x)
  kGelu,       ///< x Φ(x)
  kGeluTanh,   ///< ½x (1 + tanh(√(2/π) (x + 0.044715 x³)))
  kGeluQuick,  ///< x σ(1.702 x)
  kSwigluOai,  ///< g σ(alpha g) (clamp(up, ±limit) + 1), g = min(gate, limit). Needs a gate.
};

/// Where a row of 2n values keeps the operands of f(gate) · up.
enum class Gate : std::uint8_t {
  kNone,
  kHalves,       ///< n gates, then n ups
  kInterleaved,  ///< gate, up, gate, up, …
};

struct ActivationOptions {
  Activation activation = Activation::kIdentity;
  Gate gate = Gate::kNone;
  float alpha = 1.702F;  ///< Used by `kSwigluOai` alone, as is `limit`.
  float limit = 7.0F;
};

/// out = f(x) for x and out `[…, n]`; with a gate, out = f(gate) · up for x `[…, 2n]`.
/// Without a gate, `out` may be `x`.
TILEWRIGHT_API void activate(const Tensor& out, const Tensor& x, const ActivationOptions& options);

}  // namespace tilewright
