// Minimax fits that more than one back end evaluates, on a float or a vector of them.
#pragma once

#include "core/common.h"

namespace tilewright {

/// c0 + c1 x + c2 x² + …, by the `fma` that the caller's type has.
TILEWRIGHT_ANY_CALLEE
template <auto kFma, class Float, class... Rest>
TILEWRIGHT_INLINE Float horner(Float x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0 - Float{};
  } else {
    return kFma(horner<kFma>(x, rest...), x, c0 - Float{});
  }
}

/// log₂Φ(-a) for a ≥ 0. It keeps the far tail accurate, and falls to -inf.
template <bool kForBFloat16, auto kFma, class Float>
TILEWRIGHT_INLINE Float log2_normal_tail(Float a) {
  if constexpr (kForBFloat16) {
    return horner<kFma>(a, -1.0F, -1.15024461F, -0.462341286F, -0.0492164763F, 0.00602028927F,
                        -0.000330567065F);
  } else {
    return horner<kFma>(a, -1.0F, -1.15113129F, -0.458993546F, -0.0530791225F, 0.00779935988F,
                        -0.00062608419F, -9.75834295e-6F, 6.74923964e-6F, -4.13904098e-7F);
  }
}

}  // namespace tilewright
