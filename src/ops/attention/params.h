#pragma once

#include "formats/floats.h"
#include "ops/kv_cache/params.h"

namespace tilewright {

/// One request's queries, and which keys each of them sees.
struct Request {
  Range tokens;  ///< Its rows of `query` and `out`.
  int64_t key_count;
  int64_t window;  ///< Never 0: no limit is a window larger than any request.
  bool causal;

  [[nodiscard]] TILEWRIGHT_INLINE int64_t position_of(int64_t token) const {
    return key_count - (tokens.end - token);
  }

  /// The keys that any of `queries` sees. Both ends grow with the query's position.
  [[nodiscard]] TILEWRIGHT_INLINE Range keys_seen_by(Range queries) const {
    const Range keys = {position_of(queries.begin) - window + 1,
                        position_of(queries.end - 1) + (causal ? 1 : window)};
    const Range seen = keys.within({0, key_count});
    return seen.empty() || queries.empty() ? Range{} : seen;
  }
};

struct PagedAttentionParams {
  static constexpr const char* kName = "paged_attention";
  static constexpr int64_t kNoWindow = int64_t{1} << 60;

  HeadRows out;
  HeadRows query;
  HeadRows log_sum_exp;
  PagedCache keys;
  PagedCache values;
  IntegerTable page_table;
  Integers query_starts;
  Integers key_counts;
  Integers causal_flags;
  Floats alibi_slopes;
  Floats sinks;
  int64_t group_size;  ///< Query heads for each cache head.
  int64_t window;
  float scale;
  float soft_cap;
  bool causal;

  [[nodiscard]] TILEWRIGHT_INLINE int64_t request_count() const { return key_counts.count(); }

  [[nodiscard]] TILEWRIGHT_INLINE Request request(int64_t index) const {
    return {.tokens = {query_starts[index], query_starts[index + 1]},
            .key_count = key_counts[index],
            .window = window,
            .causal = causal_flags ? causal_flags[index] != 0 : causal};
  }
};

}  // namespace tilewright
