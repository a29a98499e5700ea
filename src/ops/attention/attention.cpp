#include "tilewright/attention.h"

#include <cmath>

#include "ops/attention/params.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

// Only pages that some query sees are checked: engines free the ones behind a window.
void check_pages(const Checks& checks, const PagedAttentionParams& params) {
  const int64_t page_size = params.keys.page_size;
  const int64_t capacity = params.page_table.columns() * page_size;
  for (int64_t index = 0; index < params.request_count(); ++index) {
    const Request request = params.request(index);
    if (request.key_count < 0 || request.key_count > capacity) {
      checks.fail("key_counts", text("be 0 to ", capacity, ", which `page_table` can address"),
                  text(request.key_count, " for request ", index));
    }
    const Range keys = request.keys_seen_by(request.tokens);
    for (int64_t column = keys.begin / page_size; column * page_size < keys.end; ++column) {
      const int64_t page = params.page_table(index, column);
      if (page < 0 || page >= params.keys.page_count) {
        checks.fail("page_table", text("name one of the ", params.keys.page_count, " pages"),
                    text(page, " at [", index, ", ", column, "]"));
      }
    }
  }
}

}  // namespace

void paged_attention(const Tensor& out, const Tensor& query, const Tensor& key_cache,
                     const Tensor& value_cache, const Tensor& page_table,
                     const Tensor& query_starts, const Tensor& key_counts,
                     const AttentionOptions& options) {
  Checks checks(PagedAttentionParams::kName);
  const Argument queries = checks.input("query", query).floating();
  const Argument keys = checks.input("key_cache", key_cache);
  check_caches(checks, keys, checks.input("value_cache", value_cache), key_cache, options.cache);
  queries.shape({kAnySize, kAnySize, key_cache.size(3)}).dense();
  const int64_t tokens = query.size(0);
  const int64_t heads = query.size(1);
  if (heads % key_cache.size(1) != 0) {
    checks.fail("query", text("have a multiple of the cache's ", key_cache.size(1), " heads"),
                text(heads));
  }
  checks.output("out", out).floating().shape({tokens, heads, value_cache.size(3)}).dense();
  checks.input("key_counts", key_counts).integer().shape({kAnySize});
  const int64_t requests = key_counts.size(0);
  checks.input("query_starts", query_starts).integer().shape({requests + 1});
  checks.input("page_table", page_table).integer().shape({kAnySize, kAnySize});
  checks.require(page_table.size(0) >= requests, "page_table", "have a row for each request",
                 page_table.size(0));
  checks.optional_input("causal_flags", options.causal_flags)
      .dtype({DType::kBool, DType::kInt32, DType::kInt64})
      .shape({requests});
  checks.optional_input("alibi_slopes", options.alibi_slopes).floating().shape({heads});
  checks.optional_input("sinks", options.sinks).floating().shape({heads});
  checks.optional_output("log_sum_exp", options.log_sum_exp)
      .dtype(DType::kFloat32)
      .shape({tokens, heads});
  const float scale = options.scale.value_or(1.0F / std::sqrt(static_cast<float>(query.size(2))));
  checks.require(std::isfinite(scale), "scale", "be finite", scale);
  checks.require(options.window >= 0, "window", "be 0 or more", options.window);
  checks.require(options.soft_cap == 0 || (options.soft_cap > 0 && std::isnormal(options.soft_cap)),
                 "soft_cap", "be 0, or positive and finite", options.soft_cap);
  const Device device = checks.finish();

  constexpr int64_t kNoWindow = PagedAttentionParams::kNoWindow;
  const PagedAttentionParams params{
      .out = HeadRows(out),
      .query = HeadRows(query),
      .log_sum_exp = HeadRows(options.log_sum_exp),
      .keys = PagedCache(key_cache, options.cache.layout, options.cache.key_scale),
      .values = PagedCache(value_cache, options.cache.layout, options.cache.value_scale),
      .page_table = IntegerTable(page_table),
      .query_starts = Integers(query_starts),
      .key_counts = Integers(key_counts),
      .causal_flags = Integers(options.causal_flags),
      .alibi_slopes = Floats(options.alibi_slopes),
      .sinks = Floats(options.sinks),
      .group_size = heads / key_cache.size(1),
      .window = options.window == 0 ? kNoWindow : std::min(options.window, kNoWindow),
      .scale = scale,
      .soft_cap = options.soft_cap,
      .causal = options.causal};
  if (device.kind == DeviceKind::kCpu) {
    checks.ascending("query_starts", params.query_starts, tokens);
    check_pages(checks, params);
  }
  if (tokens * heads * requests > 0) launch(device, params);
}

}  // namespace tilewright
