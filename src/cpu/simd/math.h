// Elementary functions on vectors. The polynomials are minimax fits.
#pragma once

#include "core/fits.h"
#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Functions take the type that their result will be rounded to, and spend no time on bits that
/// the rounding drops.
template <class Result>
inline constexpr bool kNeedsAllBits = sizeof(Result) == sizeof(float);

/// c0 + c1 x + c2 x² + …
TILEWRIGHT_INLINE F32 polynomial(F32 x, auto... coefficients) {
  return horner<fma>(x, coefficients...);
}

/// 2^x. The fit's relative error is 9e-5 for bf16, 3e-6 for f16 and 8e-8 for f32.
template <class Result>
TILEWRIGHT_INLINE F32 exp2(F32 x) {
  return exp2_from(x, [](F32 f) {
    if constexpr (std::is_same_v<Result, BFloat16>) {
      return polynomial(f, 1.0F, 0.695116787F, 0.22764499F, 0.0770670429F);
    } else if constexpr (std::is_same_v<Result, Float16>) {
      return polynomial(f, 1.0F, 0.693044845F, 0.241280205F, 0.0522424739F, 0.0134266844F);
    } else {
      return polynomial(f, 1.0F, 0.693151312F, 0.24016445F, 0.0557999132F, 0.00901703028F,
                        0.00186713009F);
    }
  });
}

/// x σ(t), given `negated_log2` = -t log₂e so that callers can fold that factor into their own.
template <class Result>
TILEWRIGHT_INLINE F32 times_sigmoid(F32 x, F32 negated_log2) {
  const F32 denominator = exp2<Result>(negated_log2) + 1.0F;
  return kNeedsAllBits<Result> ? x / denominator : quick_divide(x, denominator);
}

/// Φ(x)
template <class Result>
TILEWRIGHT_INLINE F32 normal_cdf(F32 x) {
  const F32 tail = exp2<Result>(log2_normal_tail<std::is_same_v<Result, BFloat16>, fma>(abs(x)));
  return x < 0.0F ? tail : 1.0F - tail;
}

TILEWRIGHT_INLINE F32 tanh(F32 x) {
  // The exponential form cancels near zero, where soft caps put most logits.
  const F32 near_zero =
      x * polynomial(x * x, 1.0F, -0.333331484F, 0.133259873F, -0.0530529518F, 0.0172569936F);
  const F32 elsewhere = 1.0F - 2.0F / (exp2<float>(x * (2.0F * kLog2E)) + 1.0F);
  return abs(x) < 0.5F ? near_zero : elsewhere;
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
