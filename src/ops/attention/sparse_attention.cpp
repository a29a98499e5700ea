#include "tilewright/sparse_attention.h"

#include "ops/attention/checks.h"
#include "ops/attention/sparse_params.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

/// What one cache's arguments are called.
struct Names {
  const char* cache;
  const char* indices;
  const char* counts;
  const char* page_size;
};
constexpr Names kFirst = {"key_cache", "indices", "index_counts", "page_size"};
constexpr Names kExtra = {"extra_cache", "extra_indices", "extra_counts", "extra_page_size"};

// `[pages, page_size, width]` as a cache of one head.
PagedCache single_head(const Tensor& rows) {
  Tensor cache = rows;
  cache.rank = 4;
  cache.shape = {rows.size(0), 1, rows.size(1), rows.size(2)};
  cache.strides = {rows.stride(0), 0, rows.stride(1), 1};
  return {cache, Layout::kRows, 1.0F};
}

PagedCache check_keys(const Checks& checks, const Names& names, const Argument& declared,
                      const Tensor& cache, int64_t page_size) {
  if (cache.dtype != DType::kUInt8) {
    declared.floating().shape({kAnySize, kAnySize, kAnySize}).dense();
    checks.require(page_size == 0, names.page_size, "be 0 unless the pages are packed", page_size);
    checks.require(cache.size(1) > 0 && cache.size(2) > 0, names.cache,
                   "have at least one slot and channel", shape_text(cache));
    return single_head(cache);
  }
  declared.shape({kAnySize, kAnySize}).dense();
  const int64_t room = cache.size(1) / (LatentToken::kDataBytes + LatentToken::kScaleBytes);
  if (page_size < 1 || page_size > room) {
    checks.fail(names.page_size, text("be 1 to ", room, ", which a packed page can hold"),
                text(page_size));
  }
  Tensor rows = cache;
  rows.rank = 3;
  rows.shape = {cache.size(0), page_size, LatentToken::kDataBytes};
  rows.strides = {cache.stride(0), LatentToken::kDataBytes, 1};
  PagedCache pages = single_head(rows);
  pages.width = LatentToken::kWidth;
  return pages;
}

Selection check_selection(Checks& checks, const Names& names, const PagedCache& cache,
                          const Tensor& indices, const Tensor& counts, int64_t tokens) {
  checks.input(names.indices, indices).integer().shape({tokens, kAnySize});
  checks.optional_input(names.counts, counts).integer().shape({kAnySize});
  const int64_t shares = counts ? counts.size(0) : 1;
  const int64_t tokens_per_count = shares > 0 ? tokens / shares : 0;
  if (tokens_per_count * shares != tokens) {
    checks.fail(names.counts, text("have a length that divides the ", tokens, " tokens"),
                text(shares));
  }
  return {.cache = cache,
          .indices = IntegerTable(indices),
          .counts = Integers(counts),
          .tokens_per_count = tokens_per_count,
          .block_size = 1};
}

PagedCache check_values(Checks& checks, const PagedCache& keys, const Tensor& value_cache) {
  if (keys.dtype() == DType::kUInt8) {
    checks.require(!value_cache, "value_cache", "be absent with packed pages", "a tensor");
    return keys;
  }
  checks.input("value_cache", value_cache)
      .dtype(keys.dtype())
      .shape({keys.page_count, keys.page_size, kAnySize})
      .dense();
  return single_head(value_cache);
}

PagedCache check_rope(Checks& checks, const Tensor& query, const PagedCache& keys,
                      const SparseAttentionOptions& options) {
  if (!options.query_rope && !options.rope_cache) return {};
  checks.require(keys.dtype() != DType::kUInt8, "rope_cache",
                 "be absent with packed pages, as must `query_rope`", "a tensor");
  checks.input("rope_cache", options.rope_cache)
      .dtype(keys.dtype())
      .shape({keys.page_count, keys.page_size, kAnySize})
      .dense();
  checks.input("query_rope", options.query_rope)
      .dtype(query.dtype)
      .shape_with_width(query, options.rope_cache.size(2))
      .dense();
  return single_head(options.rope_cache);
}

// Returns the number of requests, which is 0 if indices are slots.
int64_t check_requests(Checks& checks, const SparseAttentionOptions& options) {
  int64_t requests = 0;
  if (options.key_starts) {
    checks.require(!options.page_table && !options.key_counts, "key_starts",
                   "come without `page_table` and `key_counts`", "both");
    checks.input("key_starts", options.key_starts).integer().shape({kAnySize});
    requests = options.key_starts.size(0) - 1;
    checks.require(requests >= 0, "key_starts", "have requests + 1 entries", 0);
  } else if (options.page_table || options.key_counts || options.query_starts ||
             options.query_counts || options.causal) {
    checks.input("key_counts", options.key_counts).integer().shape({kAnySize});
    requests = options.key_counts.size(0);
    checks.input("page_table", options.page_table).integer().shape({kAnySize, kAnySize});
    checks.require(options.page_table.size(0) >= requests, "page_table",
                   "have a row for each request", options.page_table.size(0));
  }
  checks.optional_input("query_counts", options.query_counts).integer().shape({requests});
  return requests;
}

Selection check_extra(Checks& checks, const SparseAttentionParams& params,
                      const SparseAttentionOptions& options) {
  const Tensor& tensor = options.extra_cache;
  const PagedCache& keys = params.first.cache;
  if (!tensor && !options.extra_indices && !options.extra_counts && options.extra_page_size == 0) {
    return {.cache = keys, .indices = {}, .counts = {}, .tokens_per_count = 1, .block_size = 1};
  }
  const Argument declared = checks.input(kExtra.cache, tensor).dtype(keys.dtype());
  const PagedCache cache = check_keys(checks, kExtra, declared, tensor, options.extra_page_size);
  checks.require(cache.width == keys.width, kExtra.cache, "be as wide as `key_cache`", cache.width);
  checks.require(
      params.attention.values_in_keys() && !options.rope_cache && params.request_count == 0,
      kExtra.cache, "be absent unless indices are slots, and `key_cache` holds whole tokens",
      "a tensor");
  return check_selection(checks, kExtra, cache, options.extra_indices, options.extra_counts,
                         params.attention.token_count);
}

void check_tables(const Checks& checks, const SparseAttentionParams& params) {
  const PagedAttentionParams& attention = params.attention;
  checks.ascending("query_starts", attention.query_starts, attention.token_count);
  checks.ascending("key_starts", params.key_starts, params.first.slot_count());
  checks.within("key_counts", attention.key_counts, attention.key_count_limit() + 1);
  checks.within("query_counts", params.query_counts, attention.token_count + 1);
}

// One quick pass, over the indices if they are slots, and else over the pages that the token sees.
bool surely_inside(const SparseAttentionParams& params, const Selection& selection, int64_t token,
                   const TokenScope& scope) {
  if (params.key_starts) return true;
  const auto all_within = [](const Integers& values, int64_t count, Range allowed) {
    Range seen = {allowed.begin, allowed.begin};
    for (int64_t i = 0; i < count; ++i) {
      seen = {std::min(seen.begin, values[i]), std::max(seen.end, values[i])};
    }
    return allowed.contains(seen.begin) && allowed.contains(seen.end);
  };
  const int64_t keys = selection.key_count(token, scope.limit);
  if (params.request_count == 0) {
    return all_within(
        selection.indices.row(token), keys / selection.block_size,
        {-SparseAttentionParams::kNoLimit, selection.slot_count() / selection.block_size});
  }
  const int64_t pages = ceil_div(scope.limit, selection.cache.page_size);
  return pages <= keys && all_within(params.attention.page_table.row(scope.request), pages,
                                     {0, selection.cache.page_count});
}

void check_slots(const Checks& checks, const Names& names, const SparseAttentionParams& params,
                 const Selection& selection) {
  for (int64_t token = 0; token < params.attention.token_count; ++token) {
    const TokenScope scope = params.scope_of(token);
    const int64_t count = selection.key_count(token, scope.limit);
    if (surely_inside(params, selection, token, scope)) continue;
    for (int64_t key = 0; key < count; ++key) {
      const int64_t position = selection.position_of(token, key);
      if (params.slot_of(scope, position) < selection.slot_count()) continue;
      if (params.request_count == 0) {
        checks.fail(names.indices, text("select from the ", selection.slot_count(), " slots"),
                    text("slot ", position, " for token ", token));
      }
      const int64_t column = position / selection.cache.page_size;
      checks.fail("page_table", text("name one of the ", selection.cache.page_count, " pages"),
                  text(params.attention.page_table(scope.request, column), " at [", scope.request,
                       ", ", column, "]"));
    }
  }
}

}  // namespace

void sparse_attention(const Tensor& out, const Tensor& query, const Tensor& key_cache,
                      const Tensor& value_cache, const Tensor& indices,
                      const SparseAttentionOptions& options) {
  Checks checks(SparseAttentionParams::kName);
  const Argument queries = checks.input("query", query).floating();
  const PagedCache keys = check_keys(checks, kFirst, checks.input(kFirst.cache, key_cache),
                                     key_cache, options.page_size);
  const PagedCache values = check_values(checks, keys, value_cache);
  queries.shape({kAnySize, kAnySize, keys.width}).dense();
  const int64_t tokens = query.size(0);
  checks.output("out", out).floating().shape_with_width(query, values.width).dense();

  SparseAttentionParams params{};
  params.rope = check_rope(checks, query, keys, options);
  params.query_rope = HeadRows(options.query_rope);
  params.request_count = check_requests(checks, options);
  params.key_starts = Integers(options.key_starts);
  params.query_counts = Integers(options.query_counts);
  params.first = check_selection(checks, kFirst, keys, indices, options.index_counts, tokens);
  params.first.block_size = options.block_size;
  checks.require(options.block_size > 0 && options.block_size <= Selection::kLargestBlockSize,
                 "block_size", "be 1 to 2^20", options.block_size);

  PagedAttentionParams& attention = params.attention;
  attention.out = HeadRows(out);
  attention.query = HeadRows(query);
  attention.keys = keys;
  attention.values = values;
  attention.token_count = tokens;
  attention.group_size = query.size(1);
  attention.scale = check_softmax(checks, query, keys.width + params.rope.width, options.scale,
                                  options.sinks, options.log_sum_exp);
  attention.sinks = Floats(options.sinks);
  attention.log_sum_exp = HeadRows(options.log_sum_exp);
  attention.page_table = IntegerTable(options.page_table);
  attention.key_counts = Integers(options.key_counts);
  attention.query_starts = Integers(options.query_starts);
  attention.causal = options.causal;
  if (options.key_starts || options.key_counts) {
    checks.require(params.request_count > 0 || tokens == 0, "query",
                   "have no tokens if there are no requests", tokens);
    attention.tokens_each =
        check_query_starts(checks, options.query_starts, params.request_count, tokens);
  }
  params.extra = check_extra(checks, params, options);

  const Device device = checks.finish();
  if (device.kind == DeviceKind::kCpu) {
    check_tables(checks, params);
    check_slots(checks, kFirst, params, params.first);
    check_slots(checks, kExtra, params, params.extra);
  }
  if (tokens * query.size(1) > 0) launch(device, params);
}

}  // namespace tilewright
