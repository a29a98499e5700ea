#pragma once

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Which tokens may be drawn. Each tensor is `[requests]`, and they apply in this order. NaN
/// counts as -inf, and one best token always survives.
struct FilterOptions {
  Tensor temperature;  ///< Divides the logits; 0 keeps only the first best token.
  Tensor min_p;        ///< Drops tokens less probable than this share of the best one.
  Tensor top_k;        ///< Drops tokens below the k-th best, so ties stay; k ≤ 0 is off.
  /// Drops the least probable tokens, lowest index first, while their mass is at most 1 - p.
  Tensor top_p;
  /// Ranks equal logits by index, lowest best, for both cuts. `top_k` then keeps exactly k.
  bool rank_ties = false;
};

/// Copies `logits` `[requests, vocabulary]` to `out`, with -inf for each token that is dropped.
/// `out` may be `logits`.
TILEWRIGHT_API void filter_logits(const Tensor& out, const Tensor& logits,
                                  const FilterOptions& options);

/// Draws `tokens[r]` from the softmax of what survives in row r. The draw is a function of that
/// row, `seeds[r]` and `steps[r]` alone; pass a new step, such as the position, for each token.
TILEWRIGHT_API void sample(const Tensor& tokens, const Tensor& logits, const Tensor& seeds,
                           const Tensor& steps, const FilterOptions& options = {});

/// Token lists are `[requests, any length]`, padded with negative ids; penalties `[requests]`.
struct PenaltyOptions {
  Tensor prompt_tokens;
  Tensor repetition;  ///< Divides a positive logit, multiplies a negative one; prompt included.
  Tensor frequency;   ///< Subtracted once for each time that a token was generated.
  Tensor presence;    ///< Subtracted if the token was generated at all.
};

/// Lowers, in place, the logits of tokens that each request has already seen.
TILEWRIGHT_API void apply_penalties(const Tensor& logits, const Tensor& generated_tokens,
                                    const PenaltyOptions& options);

}  // namespace tilewright
