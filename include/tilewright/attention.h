#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/export.h"
#include "tilewright/kv_cache.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct AttentionOptions {
  CacheOptions cache;
  std::optional<float> scale;  ///< Absent is 1 / √head_size.
  bool causal = true;
  Tensor causal_flags;  ///< `[requests]`, bool or integer; replaces `causal`.
  /// A query sees keys fewer than `window` positions away, its own included; 0 is no limit.
  std::int64_t window = 0;
  float soft_cap = 0.0F;  ///< 0 is off.
  Tensor alibi_slopes;    ///< `[heads]`
  Tensor sinks;           ///< `[heads]`: logits that take weight and have no value.
  Tensor log_sum_exp;     ///< f32 `[tokens, heads]`; receives ln of the softmax denominator.
};

/// Attention over a paged cache, for any mix of prefill and decode requests.
///
/// query is `[tokens, heads, key_size]` and out `[tokens, heads, value_size]`. Request r owns the
/// n queries from `query_starts[r]` up to `query_starts[r + 1]` and has `key_counts[r]` keys, in
/// the pages of row r of `page_table`. Its query i sits at position p = key_counts[r] - n + i.
/// The logit of key j is scale · q · k, then soft_cap · tanh(logit / soft_cap), then plus
/// slope · (j - p). A query that sees no key gives zeros.
TILEWRIGHT_API void paged_attention(const Tensor& out, const Tensor& query, const Tensor& key_cache,
                                    const Tensor& value_cache, const Tensor& page_table,
                                    const Tensor& query_starts, const Tensor& key_counts,
                                    const AttentionOptions& options = {});

}  // namespace tilewright
