#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/export.h"
#include "tilewright/kv_cache.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Makes the output NVFP4: two e2m1 codes to a byte, the even channel's in the low half. Each 16
/// channels share the e4m3 scale s = global_scale · max |y| / 6, and store y · global_scale / s.
struct Nvfp4Options {
  /// e4m3 `[rows, columns]`, contiguous, in the 128 × 4 tiles that block-scaled GEMMs read. Rows
  /// are a multiple of 128, and columns are a token's blocks, rounded up to a multiple of 4.
  Tensor block_scales;
  float global_scale = 1.0F;
  std::int64_t first_scale_row = 0;  ///< Token 0's. Other tokens' scales are left alone.
};

/// Block sparsity. The query at position p of head h, which reads cache head g, sees key j only if
/// j / block > p / block - local_blocks, or if `vertical_stride` divides
/// j / block + first_phase + h · head_phase + g · kv_head_phase.
struct BlockPattern {
  std::int64_t block = 0;  ///< 0 is off.
  std::int64_t local_blocks = 0;
  std::int64_t vertical_stride = 1;
  std::int64_t first_phase = 0;
  std::int64_t head_phase = 0;
  std::int64_t kv_head_phase = 0;
};

struct AttentionOptions {
  CacheOptions cache;
  std::optional<float> scale;  ///< Absent is 1 / √head_size.
  bool causal = true;
  Tensor causal_flags;  ///< `[requests]`, bool or integer; replaces `causal`.
  /// A query sees keys fewer than `window` positions away, its own included; 0 is no limit.
  std::int64_t window = 0;
  bool window_behind_only = false;  ///< Lets a query that is not causal see every later key.
  float soft_cap = 0.0F;            ///< 0 is off.
  Tensor alibi_slopes;              ///< `[heads]`
  Tensor sinks;                     ///< `[heads]`: logits that take weight and have no value.
  Tensor log_sum_exp;      ///< f32 `[tokens, heads]`; receives ln of the softmax denominator.
  bool base2_log = false;  ///< Makes that logarithm log₂.
  /// `[requests + 1]`. With it, `page_table` is one list, in which request r's pages start at
  /// `page_starts[r]`, and `key_counts` counts only the keys in each request's last page.
  Tensor page_starts;
  Tensor scale_factor;      ///< One float that multiplies `scale`, read on the device.
  float out_scale = 1.0F;   ///< Multiplies the result.
  Tensor out_scale_factor;  ///< The same for `out_scale`.
  Nvfp4Options nvfp4;
  Tensor head_mapping;  ///< `[heads]`: the cache head of each. Without it, neighbours share one.
  BlockPattern pattern;
};

/// Attention over a paged cache, for any mix of prefill and decode requests.
///
/// query is `[tokens, heads, key_size]` and out `[tokens, heads, value_size]`. Request r owns the
/// n queries from `query_starts[r]` up to `query_starts[r + 1]` and has `key_counts[r]` keys, in
/// the pages of row r of `page_table`. Its query i sits at position p = key_counts[r] - n + i.
/// The logit of key j is scale · q · k, then soft_cap · tanh(logit / soft_cap), then plus
/// slope · (j - p). A query that sees no key gives zeros.
///
/// Without `query_starts`, requests own equal shares of the queries.
///
/// For latent attention (MLA), `value_cache` is a view of the first columns of `key_cache`.
///
/// query and out may be fp8. With `nvfp4.block_scales`, out is uint8 and half as wide.
TILEWRIGHT_API void paged_attention(const Tensor& out, const Tensor& query, const Tensor& key_cache,
                                    const Tensor& value_cache, const Tensor& page_table,
                                    const Tensor& query_starts, const Tensor& key_counts,
                                    const AttentionOptions& options = {});

}  // namespace tilewright
