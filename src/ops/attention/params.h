#pragma once

#include <algorithm>

#include "formats/floats.h"
#include "formats/nvfp4.h"
#include "ops/kv_cache/params.h"
#include "tilewright/attention.h"

namespace tilewright {

/// One request's queries, and which keys each of them sees.
template <class Index>
struct RequestOf {
  using Span = RangeOf<Index>;

  Span tokens;  ///< Its rows of `query` and `out`.
  Index key_count;
  /// A query sees keys fewer than this many positions away. No limit is more than any request has.
  Index behind;
  Index ahead;

  [[nodiscard]] TILEWRIGHT_INLINE Index position_of(Index token) const {
    return key_count - (tokens.end - token);
  }

  /// The keys that any of `queries` sees. Both ends grow with the query's position.
  [[nodiscard]] TILEWRIGHT_INLINE Span keys_seen_by(Span queries) const {
    const Span keys = {position_of(queries.begin) - behind + 1,
                       position_of(queries.end - 1) + ahead};
    const Span seen = keys.within({0, key_count});
    return seen.empty() || queries.empty() ? Span{} : seen;
  }
};

using Request = RequestOf<int64_t>;

struct PagedAttentionParams {
  static constexpr const char* kName = "paged_attention";
  static constexpr int64_t kNoWindow = int64_t{1} << 60;
  static constexpr int64_t kLargestPatternTerm = int64_t{1} << 30;

  HeadRows out;
  HeadRows query;
  HeadRows log_sum_exp;
  PagedCache keys;
  PagedCache values;
  IntegerTable page_table;
  Integers page_starts;
  Integers query_starts;
  Integers key_counts;
  Integers causal_flags;
  Integers head_mapping;  ///< With it, each query head is a group of its own.
  Floats alibi_slopes;
  Floats sinks;
  Floats scale_factor;
  Floats out_scale_factor;
  BlockScales block_scales;  ///< Present if `out` is NVFP4.
  BlockPattern pattern;
  int64_t token_count;
  int64_t group_size;   ///< Consecutive query heads that read one cache head.
  int64_t tokens_each;  ///< For each request, if there are no `query_starts`.
  int64_t behind = kNoWindow;
  int64_t ahead = kNoWindow;  ///< For requests that are not causal.
  float scale;
  float out_scale = 1.0F;
  float soft_cap;
  bool causal;
  bool base2_log;

  /// Whether a token's value is the first channels of its key, so that one read serves for both.
  [[nodiscard]] TILEWRIGHT_INLINE bool values_in_keys() const {
    return values.pages.data == keys.pages.data && values.width <= keys.width &&
           keys.layout == Layout::kRows && !keys.is_classic() &&
           (keys.page_count == 1 || values.pages.token_stride == keys.pages.token_stride) &&
           (keys.heads == 1 || values.pages.head_stride == keys.pages.head_stride) &&
           (keys.page_size == 1 || values.row_stride == keys.row_stride);
  }

  [[nodiscard]] TILEWRIGHT_INLINE int64_t group_count() const {
    return head_mapping ? head_mapping.count() : keys.heads;
  }

  /// A GPU must check that the cache has this head.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t cache_head_of(int64_t group) const {
    return head_mapping ? head_mapping[group] : group;
  }

  /// Where a head's vertical stripes fall in `pattern`.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t phase_of(int64_t head, int64_t cache_head) const {
    return (pattern.first_phase + head * pattern.head_phase + cache_head * pattern.kv_head_phase) %
           pattern.vertical_stride;
  }

  /// Whether `pattern` shows a block of keys to a query in `query_block`. A query before the first
  /// key is in block 0.
  template <class Index>
  [[nodiscard]] TILEWRIGHT_INLINE bool shows(Index block, Index query_block, Index phase) const {
    return block > query_block - static_cast<Index>(pattern.local_blocks) ||
           (block + phase) % static_cast<Index>(pattern.vertical_stride) == 0;
  }

  /// What multiplies the product of a query and a stored key.
  [[nodiscard]] TILEWRIGHT_INLINE float logit_scale() const {
    return scale * scale_factor.value_or(0, 1.0F) * keys.scale;
  }

  /// What multiplies the weighted mean of stored values.
  [[nodiscard]] TILEWRIGHT_INLINE float result_scale() const {
    return out_scale * out_scale_factor.value_or(0, 1.0F) * values.scale;
  }

  /// Stores log₂ of a row's denominator, in the base that the caller wants.
  TILEWRIGHT_INLINE void store_log_sum(int64_t token, int64_t head, float log2_sum) const {
    *reinterpret_cast<float*>(log_sum_exp.at(token, head)) =
        base2_log ? log2_sum : log2_sum * std::numbers::ln2_v<float>;
  }

  /// The head size that a kernel must have room for.
  [[nodiscard]] int64_t widest() const { return std::max(keys.width, values.width); }

  [[nodiscard]] TILEWRIGHT_INLINE int64_t request_count() const { return key_counts.count(); }

  /// Where a request's pages are in its row of `page_table`.
  [[nodiscard]] Range page_columns(int64_t index) const {
    if (!page_starts) return {0, page_table.columns()};
    return {page_starts[index], page_starts[index + 1]};
  }

  [[nodiscard]] Integers pages_of(int64_t index) const {
    return page_table.row(page_starts ? 0 : index, page_columns(index));
  }

  /// The most that an entry of `key_counts` may be.
  [[nodiscard]] int64_t key_count_limit() const {
    return (page_starts ? 1 : page_table.columns()) * keys.page_size;
  }

  [[nodiscard]] TILEWRIGHT_INLINE bool is_causal(int64_t index) const {
    return causal_flags ? causal_flags[index] != 0 : causal;
  }

  [[nodiscard]] Request request(int64_t index) const {
    const Range columns = page_columns(index);
    const int64_t earlier_keys = page_starts ? (columns.size() - 1) * keys.page_size : 0;
    return {.tokens = query_starts ? Range{query_starts[index], query_starts[index + 1]}
                                   : Range{index * tokens_each, (index + 1) * tokens_each},
            .key_count = columns.empty() ? 0 : earlier_keys + key_counts[index],
            .behind = behind,
            .ahead = is_causal(index) ? 1 : ahead};
  }
};

}  // namespace tilewright
