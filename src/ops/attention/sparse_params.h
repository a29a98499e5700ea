// Sparse attention is paged attention with a list of keys for each token. A token's keys are
// numbered in the order of its indices, and each number leads to a position, and that to a slot.
#pragma once

#include <limits>

#include "formats/latent.h"
#include "ops/attention/params.h"

namespace tilewright {

/// The keys that tokens select from one cache.
struct Selection {
  /// It has one head. Packed pages are uint8, with `row` giving a token's values and rope.
  PagedCache cache;
  IntegerTable indices;  ///< It has no columns if there is no such cache.
  Integers counts;
  int64_t tokens_per_count;
  int64_t block_size;

  [[nodiscard]] TILEWRIGHT_INLINE bool packed() const { return cache.dtype() == DType::kUInt8; }
  [[nodiscard]] TILEWRIGHT_INLINE int64_t slot_count() const {
    return cache.page_count * cache.page_size;
  }

  /// How many numbers a token that sees `limit` positions has, skipped keys included.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t key_count(int64_t token, int64_t limit) const {
    int64_t entries = std::min(indices.columns(), ceil_div(limit, block_size));
    if (counts) entries = std::clamp<int64_t>(counts[token / tokens_per_count], 0, entries);
    return entries * block_size;
  }

  /// Negative for a key that is skipped.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t position_of(int64_t token, int64_t key) const {
    if (block_size == 1) return indices(token, key);
    const int64_t block = indices(token, key / block_size);
    if (block < 0) return -1;
    return std::min(block, int64_t{kLastBlock}) * block_size + key % block_size;
  }

  [[nodiscard]] TILEWRIGHT_INLINE LatentToken packed_token(int64_t page, int64_t offset) const {
    std::byte* const data = cache.row(page, 0, offset);
    std::byte* const scales = cache.row(page, 0, cache.page_size);
    return {reinterpret_cast<Float8E4M3*>(data), data + LatentToken::kValues,
            reinterpret_cast<std::uint8_t*>(scales + offset * LatentToken::kScaleBytes)};
  }

  /// Their product is past any cache, and does not overflow.
  static constexpr int64_t kLargestBlockSize = int64_t{1} << 20;
  static constexpr int64_t kLastBlock = int64_t{1} << 39;
};

/// What a token sees of the first cache.
struct TokenScope {
  int64_t request;
  int64_t limit;  ///< Later positions are dropped. It is 0 for a token that is padding.
};

struct SparseAttentionParams {
  static constexpr const char* kName = "sparse_attention";
  static constexpr int64_t kNoLimit = PagedAttentionParams::kNoWindow;
  static constexpr int64_t kSkipped = -1;
  static constexpr int64_t kWrongSlot = std::numeric_limits<int64_t>::max();

  /// Its `keys` are `first.cache`. It has no window, soft cap, slopes or scale but `scale`. Its
  /// `sinks` stay out of `log_sum_exp`.
  PagedAttentionParams attention;
  HeadRows query_rope;
  PagedCache rope;  ///< Its width is 0 if there is none.
  Integers key_starts;
  Integers query_counts;
  int64_t request_count;  ///< 0 if indices are slots.
  Selection first;
  Selection extra;  ///< Only where the values are in the keys, with no `rope` and no requests.

  /// Whatever the tables hold, it reads only inside them, and so does `slot_of`.
  [[nodiscard]] TILEWRIGHT_INLINE TokenScope scope_of(int64_t token) const {
    if (request_count == 0) return {0, kNoLimit};
    const int64_t request = request_of(token);
    const Integers& starts = attention.query_starts;
    const int64_t begin = starts ? starts[request] : request * attention.tokens_each;
    int64_t end = starts ? starts[request + 1] : begin + attention.tokens_each;
    if (query_counts) end = std::min(end, begin + query_counts[request]);
    if (token < begin || token >= end) return {request, 0};
    const int64_t keys =
        key_starts ? key_starts[request + 1] - key_starts[request] : attention.key_counts[request];
    const int64_t room =
        key_starts ? first.slot_count() : attention.page_table.columns() * first.cache.page_size;
    const int64_t hidden = attention.causal ? end - token - 1 : 0;
    return {request, std::clamp<int64_t>(keys - hidden, 0, room)};
  }

  /// The slot of a position that `position_of` gave, or `kSkipped`. A kernel must still check
  /// that it is below the cache's `slot_count`.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t slot_of(const TokenScope& scope, int64_t position) const {
    if (position < 0) return kSkipped;
    if (request_count == 0) return position;
    if (position >= scope.limit) return kSkipped;
    if (key_starts) {
      const int64_t start = key_starts[scope.request];
      return start < 0 || start > kNoLimit ? kWrongSlot : start + position;
    }
    const int64_t page_size = first.cache.page_size;
    const int64_t page = attention.page_table(scope.request, position / page_size);
    if (page < 0 || page >= first.cache.page_count) return kWrongSlot;
    return page * page_size + position % page_size;
  }

  /// The last request that starts at or before `token`.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t request_of(int64_t token) const {
    if (!attention.query_starts) return token / attention.tokens_each;
    Range range = {0, request_count};
    while (range.size() > 1) {
      const int64_t middle = range.begin + range.size() / 2;
      (attention.query_starts[middle] <= token ? range.begin : range.end) = middle;
    }
    return range.begin;
  }
};

}  // namespace tilewright
