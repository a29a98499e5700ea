// Minimax fits that more than one back end evaluates. `polynomial(c0, c1, …)` is the caller's.
#pragma once

#include "core/common.h"

namespace tilewright {

/// log₂Φ(-a) for a ≥ 0. It keeps the far tail accurate, and falls to -inf.
TILEWRIGHT_ANY_CALLEE
template <bool kForBFloat16, class Polynomial>
TILEWRIGHT_INLINE auto log2_normal_tail(const Polynomial& polynomial) {
  if constexpr (kForBFloat16) {
    return polynomial(-1.0F, -1.15024461F, -0.462341286F, -0.0492164763F, 0.00602028927F,
                      -0.000330567065F);
  } else {
    return polynomial(-1.0F, -1.15113129F, -0.458993546F, -0.0530791225F, 0.00779935988F,
                      -0.00062608419F, -9.75834295e-6F, 6.74923964e-6F, -4.13904098e-7F);
  }
}

}  // namespace tilewright
