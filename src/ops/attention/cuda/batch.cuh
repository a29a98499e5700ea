// A call's requests as the GPU sees them: checked as they are read, and laid end to end as work.
//
// A row is one query token in one query head. The heads that share a cache head form consecutive
// rows, so one pass over the cache serves them all.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/divisor.cuh"
#include "cuda/guard.cuh"
#include "cuda/warp.cuh"
#include "ops/attention/params.h"

namespace tilewright::cuda {

/// Kernels number rows, keys and pages in 32 bits: a short call's time is mostly this arithmetic.
inline constexpr int kMaxAttentionIndex = 1 << 30;
using Span = RangeOf<int>;

struct DeviceRequest : RequestOf<int> {
  int rows;
  int table_row;
  int first_column;
};

/// Where a key is stored.
struct Slot {
  unsigned page;
  unsigned offset;
};

class AttentionBatch {
 public:
  /// A kernel takes the requests whose number of rows is in `own_rows`.
  AttentionBatch(const PagedAttentionParams& call, Span own_rows)
      : params(call),
        group(call.group_size),
        request_count(static_cast<int>(call.request_count())),
        is_classic(call.keys.is_classic()),
        has_pattern(call.pattern.block > 0),
        pattern_block(std::max<int64_t>(call.pattern.block, 1)),
        pattern_stride(call.pattern.vertical_stride),
        page_size_(call.keys.page_size),
        own_rows_(own_rows),
        behind_(limited(call.behind)),
        ahead_(limited(call.ahead)),
        tokens_each_(limited(call.tokens_each)),
        token_count_(limited(call.token_count)),
        columns_(limited(call.page_table.columns())),
        page_count_(limited(call.keys.page_count)),
        count_limit_(limited(call.key_count_limit())) {}

  /// A request that is wrong, or is another kernel's, has no rows.
  [[nodiscard]] TILEWRIGHT_DEVICE DeviceRequest request(int index) const {
    const int count = params.key_counts.narrowed(index);
    Span tokens = {index * tokens_each_, (index + 1) * tokens_each_};
    if (params.query_starts) {
      tokens = {params.query_starts.narrowed(index), params.query_starts.narrowed(index + 1)};
    }
    Span columns = {0, columns_};
    int64_t keys = count;
    if (params.page_starts) {
      columns = {params.page_starts.narrowed(index), params.page_starts.narrowed(index + 1)};
      keys = columns.empty() ? 0 : keys + int64_t{columns.size() - 1} * page_size_.value();
    }
    const auto ascends = [](Span span, unsigned limit) {
      return static_cast<unsigned>(span.begin) <= static_cast<unsigned>(span.end) &&
             static_cast<unsigned>(span.end) <= limit;
    };
    const bool valid = starts_.holds(ascends(tokens, token_count_), tokens.end) &&
                       starts_.holds(ascends(columns, columns_), columns.end) &&
                       counts_.holds(ascends({0, count}, count_limit_) &&
                                         keys <= (page_count_ > 0 ? kMaxAttentionIndex : 0),
                                     count);
    const int rows = valid ? tokens.size() * group.value() : 0;
    return {{tokens, static_cast<int>(keys), behind_, params.is_causal(index) ? 1 : ahead_},
            own_rows_.contains(rows) ? rows : 0,
            params.page_starts ? 0 : index,
            columns.begin};
  }

  /// The keys that any of a request's `rows` sees.
  [[nodiscard]] TILEWRIGHT_DEVICE Span keys_seen_by(const DeviceRequest& request, Span rows) const {
    const int first = request.tokens.begin;
    return request.keys_seen_by({first + rows.begin / group, first + (rows.end - 1) / group + 1});
  }

  /// For a key that some query sees. A wrong page gives way to page 0.
  [[nodiscard]] TILEWRIGHT_DEVICE Slot slot_of(const DeviceRequest& request, int key) const {
    const int page = params.page_table.row(static_cast<unsigned>(request.table_row))
                         .narrowed(request.first_column + key / page_size_);
    const bool valid = pages_.holds(static_cast<unsigned>(page) < page_count_, page);
    return {valid ? static_cast<unsigned>(page) : 0, static_cast<unsigned>(key % page_size_)};
  }

  /// A query head's entry in `head_mapping`. A wrong one gives way to head 0.
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned mapped_head(unsigned query_head) const {
    const int head = params.head_mapping.narrowed(query_head);
    return heads_.holds(head >= 0 && head < params.keys.heads, head) ? head : 0;
  }

  /// With a `head_mapping`, the batch in groups of the size that it has if it is the usual one.
  [[nodiscard]] AttentionBatch regrouped() const {
    PagedAttentionParams call = params;
    const int64_t heads = call.head_mapping.count();
    if (heads > 0 && heads % call.keys.heads == 0) call.group_size = heads / call.keys.heads;
    return {call, own_rows_};
  }

  /// Whether `head_mapping` sends the heads of any group apart. A whole warp calls this.
  [[nodiscard]] TILEWRIGHT_DEVICE bool splits_groups() const {
    const Integers& mapping = params.head_mapping;
    bool apart = false;
#pragma unroll 2
    for (int head = lane_index(); head < mapping.count(); head += kWarp) {
      apart |= mapping.narrowed(head) != mapping.narrowed(head - head % group);
    }
    return any_lane(apart);
  }

  PagedAttentionParams params;
  Divisor group;
  int request_count;
  bool is_classic;
  bool has_pattern;
  Divisor pattern_block;
  Divisor pattern_stride;

 private:
  static int limited(int64_t value) { return std::min<int64_t>(value, kMaxAttentionIndex); }

  Divisor page_size_;
  Span own_rows_;
  int behind_;
  int ahead_;
  int tokens_each_;
  int token_count_;
  int columns_;
  unsigned page_count_;
  int count_limit_;
  Guard starts_{"paged_attention: `query_starts` and `page_starts` must ascend within their lists"};
  Guard counts_{"paged_attention: `key_counts` must be 0 or more, and fit the request's pages"};
  Guard pages_{"paged_attention: `page_table` must name pages of the cache"};
  Guard heads_{"paged_attention: `head_mapping` must name heads of the cache"};
};

/// One row of a request. A row past the last stands in for it, but is not `live`.
struct QueryRow {
  unsigned token;
  unsigned head;
  bool live;

  TILEWRIGHT_DEVICE QueryRow(const AttentionBatch& batch, const DeviceRequest& request, int kv_head,
                             int row)
      : token(request.tokens.begin + min(row, request.rows - 1) / batch.group),
        head(kv_head * batch.group.value() + min(row, request.rows - 1) % batch.group),
        live(row < request.rows) {}
};

/// Calls `function.template operator()<T>()` with a query's type, which is `Operand` or fp8.
template <class Operand, class Function>
TILEWRIGHT_DEVICE void visit_query(DType dtype, const Function& function) {
  if (!is_float8(dtype)) return function.template operator()<Operand>();
  if (dtype == DType::kFloat8E4M3) return function.template operator()<Float8E4M3>();
  function.template operator()<Float8E5M2>();
}

/// Finds which request a position falls in, when each takes up `size_of(request)` positions. A
/// whole warp uses it, for positions that never decrease.
class RequestCursor {
 public:
  struct Place {
    DeviceRequest request;  ///< It has no rows if the position is past the last.
    unsigned start;
  };

  /// Reads the next 32 requests ahead of a `seek`, and returns where they end.
  template <class SizeOf>
  TILEWRIGHT_DEVICE unsigned read(const AttentionBatch& batch, const SizeOf& size_of) {
    const int index = first_ + lane_index();
    own_ = batch.request(min(index, batch.request_count - 1));
    size_ = index < batch.request_count ? size_of(own_) : 0;
    end_ = start_ + running_sum(size_);
    has_read_ = true;
    return from_lane(end_, kWarp - 1);
  }

  template <class SizeOf>
  TILEWRIGHT_DEVICE Place seek(const AttentionBatch& batch, unsigned position,
                               const SizeOf& size_of) {
    for (; first_ < batch.request_count; first_ += kWarp) {
      if (!has_read_) read(batch, size_of);
      has_read_ = false;
      if (const int lane = first_lane_where(end_ > position); lane >= 0) return place_of(lane);
      start_ = from_lane(end_, kWarp - 1);
    }
    return {};
  }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE Place place_of(int lane) const {
    const auto take = [&](int value) { return from_lane(value, lane); };
    const Span tokens = {take(own_.tokens.begin), take(own_.tokens.end)};
    return {{{tokens, take(own_.key_count), own_.behind, take(own_.ahead)},
             take(own_.rows),
             take(own_.table_row),
             take(own_.first_column)},
            from_lane(end_ - size_, lane)};
  }

  int first_ = 0;
  unsigned start_ = 0;  // Of request `first_`.
  bool has_read_ = false;
  DeviceRequest own_{};
  unsigned size_ = 0;
  unsigned end_ = 0;
};

}  // namespace tilewright::cuda
