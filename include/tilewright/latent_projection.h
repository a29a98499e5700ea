// The products around latent attention (MLA). docs/latent.md has examples.
//
// An array *in strips* is `[⌈columns/c⌉, rows, c]`, where c elements are 32 bytes: element
// (row, column) is at [column / c, row, column % c], and zeros complete the last strip.
#pragma once

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out[t, h] = x[t, h] · weight[h], for out `[tokens, heads, n]` and x `[tokens, heads, k]`, all
/// bf16 or all f16, or on a CPU all f32. weight is `[heads, k, n]`, dense along either of the two,
/// or 16-bit and in strips, with k or more rows.
TILEWRIGHT_API void head_linear(const Tensor& out, const Tensor& x, const Tensor& weight);

/// y = v · weightᵀ, rounded to x's dtype. With an int8 weight, y = (q · weightᵀ + bias) · scales ·
/// s.
struct ProjectionCodes {
  Tensor scales;  ///< Floats `[n]`.
  Tensor bias;    ///< int32 `[n]`; absent is 0.
  /// One float: q = round(f16(v / x_scale + x_offset)) and s = 1. Without it, a row has
  /// s = max |v| / 127 and q = round(v / s).
  Tensor x_scale;
  Tensor x_offset;  ///< One int8; absent is 0.
};

struct LatentProjectionOptions {
  Tensor query_bias;  ///< `[query_rank]`, added to z.
  float eps = 1e-6F;
  Tensor normed_query;  ///< `[tokens, query_rank]`; receives z.
  ProjectionCodes down;
  ProjectionCodes up;
  Tensor cache_scale;   ///< One float, which divides what goes to an int8 `latent_cache`.
  Tensor query_scales;  ///< `[heads]`, which multiply what goes to an int8 `query_latent`.
};

/// All that comes before latent attention, from bf16 or f16 x `[tokens, hidden]`:
///
///   [latent | key | z] = x · down_weightᵀ, and then z = rms(z) · query_norm + query_bias
///   [plain | rope] for each head = z · up_weightᵀ
///   query_latent = plain · head_weight[head]              query_rope = rotate(rope)
///   latent_cache[slot] = rms(latent) · latent_norm        rope_cache[slot] = rotate(key)
///
/// rotate(v) = v · cos + [-v[r/2:], v[:r/2]] · sin, with cos and sin `[tokens, r]`. The first two
/// weights are in strips, with rows padded to a multiple of 16, and have x's dtype or are int8. The
/// third is as for `head_linear`, but not in strips. A cache is `[pages, page_size, width]`, or
/// each page is in strips. A negative slot is skipped.
TILEWRIGHT_API void project_latent(const Tensor& query_latent, const Tensor& query_rope,
                                   const Tensor& latent_cache, const Tensor& rope_cache,
                                   const Tensor& x, const Tensor& slots, const Tensor& cos,
                                   const Tensor& sin, const Tensor& down_weight,
                                   const Tensor& up_weight, const Tensor& head_weight,
                                   const Tensor& query_norm, const Tensor& latent_norm,
                                   const LatentProjectionOptions& options = {});

}  // namespace tilewright
