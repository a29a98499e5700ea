#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct SparseAttentionOptions {
  std::optional<float> scale;  ///< Absent is 1 / √(key_size + rope_size).
  Tensor sinks;                ///< `[heads]`: logits that take weight and have no value.
  /// f32 `[tokens, heads]`; receives ln Σ e^logit, without the sink, or +∞ if there is no key.
  Tensor log_sum_exp;
  Tensor query_rope;  ///< `[tokens, heads, rope_size]`: more channels of the query.
  Tensor rope_cache;  ///< `[pages, page_size, rope_size]`: those of the keys.

  /// With these, or with `key_starts`, indices are positions in the token's request.
  Tensor page_table;
  Tensor key_counts;
  Tensor key_starts;    ///< `[requests + 1]`: each request has these consecutive slots.
  Tensor query_starts;  ///< `[requests + 1]`. Without it, requests own equal shares of the tokens.
  Tensor query_counts;  ///< `[requests]`: a request's tokens after this many are padding.
  bool causal = false;  ///< Query i of n sees the first key_count - n + i + 1 positions.

  std::int64_t block_size = 1;  ///< Index m selects this many keys, from m · block_size.
  /// How many of a row's indices count. Equal shares of the tokens may share an entry.
  Tensor index_counts;
  std::int64_t page_size = 0;  ///< Of packed pages.

  /// A second cache in the same softmax, of the first one's form. Each index is one slot.
  Tensor extra_cache;
  Tensor extra_indices;
  Tensor extra_counts;
  std::int64_t extra_page_size = 0;
};

/// Attention of each token over the keys that its row of `indices` `[tokens, count]` selects.
///
/// query is `[tokens, heads, key_size]` and out `[tokens, heads, value_size]`. All heads share the
/// caches, `[pages, page_size, width]`. `value_cache` may be a view of the first columns of
/// `key_cache`. Or `key_cache` is the uint8 pages of `store_latent`, whose 512 channels are both
/// key and value, and `value_cache` is absent.
///
/// An index is a slot, page · page_size + offset. Negative ones are skipped, and repeats count each
/// time. A query that sees n positions drops later ones, and reads only ⌈n / block_size⌉ indices.
/// A token with no key gives zeros.
TILEWRIGHT_API void sparse_attention(const Tensor& out, const Tensor& query,
                                     const Tensor& key_cache, const Tensor& value_cache,
                                     const Tensor& indices,
                                     const SparseAttentionOptions& options = {});

}  // namespace tilewright
