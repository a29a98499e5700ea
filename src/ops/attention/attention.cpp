#include "tilewright/attention.h"

#include <cmath>

#include "ops/attention/checks.h"
#include "ops/attention/params.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

// Only pages that some query sees are checked: engines free the ones behind a window.
void check_pages(const Checks& checks, const PagedAttentionParams& params) {
  const int64_t page_size = params.keys.page_size;
  for (int64_t index = 0; index < params.request_count(); ++index) {
    const int64_t count = params.key_counts[index];
    if (count < 0 || count > params.key_count_limit()) {
      checks.fail("key_counts",
                  text("be 0 to ", params.key_count_limit(),
                       params.page_starts ? ", the page size" : ", which `page_table` can address"),
                  text(count, " for request ", index));
    }
    const Request request = params.request(index);
    const Integers pages = params.pages_of(index);
    const Range keys = request.keys_seen_by(request.tokens);
    for (int64_t column = keys.begin / page_size; column * page_size < keys.end; ++column) {
      const int64_t page = pages[column];
      if (page < 0 || page >= params.keys.page_count) {
        checks.fail("page_table", text("name one of the ", params.keys.page_count, " pages"),
                    text(page, " at [", index, ", ", column, "]"));
      }
    }
  }
}

void check_page_table(Checks& checks, const Tensor& page_table, const Tensor& page_starts,
                      int64_t requests) {
  const Argument table = checks.input("page_table", page_table).integer();
  if (page_starts) {
    table.shape({kAnySize});
    checks.input("page_starts", page_starts).integer().shape({requests + 1});
    return;
  }
  table.shape({kAnySize, kAnySize});
  checks.require(page_table.size(0) >= requests, "page_table", "have a row for each request",
                 page_table.size(0));
}

void check_factor(Checks& checks, const char* name, const Tensor& factor) {
  checks.optional_input(name, factor).floating();
  checks.require(!factor || factor.numel() == 1, name, "have one element", factor.numel());
}

BlockScales check_output(Checks& checks, const Tensor& out, const Tensor& query, int64_t width,
                         const Nvfp4Options& options) {
  const int64_t tokens = query.size(0);
  const int64_t heads = query.size(1);
  const Argument written = checks.output("out", out);
  const Tensor& scales = options.block_scales;
  if (!scales) {
    written.floating_or_float8().shape({tokens, heads, width}).dense();
    checks.require(options.global_scale == 1 && options.first_scale_row == 0, "block_scales",
                   "be given with `global_scale` or `first_scale_row`", "none");
    return {};
  }
  checks.require(width % kNvfp4Block == 0, "value_cache",
                 "have a head size that is a multiple of 16 for NVFP4 output", width);
  written.dtype(DType::kUInt8).shape({tokens, heads, width / 2}).dense();
  checks.output("block_scales", scales)
      .dtype(DType::kFloat8E4M3)
      .shape({kAnySize, round_up(heads * width / kNvfp4Block, BlockScales::kTileColumns)})
      .dense(2);
  checks.require(scales.size(0) % BlockScales::kTileRows == 0, "block_scales",
                 "have a multiple of 128 rows", scales.size(0));
  if (options.first_scale_row < 0 || options.first_scale_row > scales.size(0) - tokens) {
    checks.fail("first_scale_row",
                text("leave room for ", tokens, " tokens in the ", scales.size(0),
                     " rows of `block_scales`"),
                text(options.first_scale_row));
  }
  checks.require(std::isnormal(options.global_scale) && options.global_scale > 0, "global_scale",
                 "be positive and finite", options.global_scale);
  return {.data = static_cast<Float8E4M3*>(scales.data),
          .columns = scales.size(1),
          .first_row = options.first_scale_row,
          .global_scale = options.global_scale};
}

void check_pattern(const Checks& checks, const BlockPattern& pattern) {
  const auto check = [&](const char* name, int64_t value, int64_t least) {
    if (value < least || value > PagedAttentionParams::kLargestPatternTerm) {
      checks.fail(name, text("be ", least, " to 2^30"), text(value));
    }
    checks.require(pattern.block > 0 || value == least, name, "come with a `pattern_block`", value);
  };
  check("pattern_block", pattern.block, 0);
  check("local_blocks", pattern.local_blocks, 0);
  check("vertical_stride", pattern.vertical_stride, 1);
  check("first_phase", pattern.first_phase, 0);
  check("head_phase", pattern.head_phase, 0);
  check("kv_head_phase", pattern.kv_head_phase, 0);
}

// The usual mapping lets the heads that share a cache head share one pass over it too.
void drop_even_mapping(PagedAttentionParams& params) {
  const int64_t heads = params.head_mapping.count();
  if (heads == 0 || heads % params.keys.heads != 0) return;
  const int64_t group = heads / params.keys.heads;
  for (int64_t head = 0; head < heads; ++head) {
    if (params.head_mapping[head] != head / group) return;
  }
  params.head_mapping = {};
  params.group_size = group;
}

}  // namespace

void paged_attention(const Tensor& out, const Tensor& query, const Tensor& key_cache,
                     const Tensor& value_cache, const Tensor& page_table,
                     const Tensor& query_starts, const Tensor& key_counts,
                     const AttentionOptions& options) {
  Checks checks(PagedAttentionParams::kName);
  const Argument queries = checks.input("query", query).floating_or_float8();
  const Argument keys = checks.input("key_cache", key_cache);
  const CachePair caches = check_caches(checks, keys, checks.input("value_cache", value_cache),
                                        key_cache, value_cache, options.cache);
  queries.shape({kAnySize, kAnySize, caches.keys.width}).dense();
  const int64_t tokens = query.size(0);
  const int64_t heads = query.size(1);
  checks.optional_input("head_mapping", options.head_mapping).integer().shape({heads});
  if (!options.head_mapping && heads % key_cache.size(1) != 0) {
    checks.fail("query", text("have a multiple of the cache's ", key_cache.size(1), " heads"),
                text(heads));
  }
  const BlockScales block_scales =
      check_output(checks, out, query, caches.values.width, options.nvfp4);
  checks.input("key_counts", key_counts).integer().shape({kAnySize});
  const int64_t requests = key_counts.size(0);
  const int64_t tokens_each = check_query_starts(checks, query_starts, requests, tokens);
  check_page_table(checks, page_table, options.page_starts, requests);
  check_factor(checks, "scale_factor", options.scale_factor);
  check_factor(checks, "out_scale_factor", options.out_scale_factor);
  checks.optional_input("causal_flags", options.causal_flags)
      .dtype({DType::kBool, DType::kInt32, DType::kInt64})
      .shape({requests});
  checks.optional_input("alibi_slopes", options.alibi_slopes).floating().shape({heads});
  const float scale = check_softmax(checks, query, query.size(2), options.scale, options.sinks,
                                    options.log_sum_exp);
  check_pattern(checks, options.pattern);
  checks.require(std::isfinite(options.out_scale), "out_scale", "be finite", options.out_scale);
  checks.require(options.window >= 0, "window", "be 0 or more", options.window);
  checks.require(options.soft_cap == 0 || (options.soft_cap > 0 && std::isnormal(options.soft_cap)),
                 "soft_cap", "be 0, or positive and finite", options.soft_cap);
  const Device device = checks.finish();

  constexpr int64_t kNoWindow = PagedAttentionParams::kNoWindow;
  const int64_t window = options.window == 0 ? kNoWindow : std::min(options.window, kNoWindow);
  PagedAttentionParams params{.out = HeadRows(out),
                              .query = HeadRows(query),
                              .log_sum_exp = HeadRows(options.log_sum_exp),
                              .keys = caches.keys,
                              .values = caches.values,
                              .page_table = IntegerTable(page_table),
                              .page_starts = Integers(options.page_starts),
                              .query_starts = Integers(query_starts),
                              .key_counts = Integers(key_counts),
                              .causal_flags = Integers(options.causal_flags),
                              .head_mapping = Integers(options.head_mapping),
                              .alibi_slopes = Floats(options.alibi_slopes),
                              .sinks = Floats(options.sinks),
                              .scale_factor = Floats(options.scale_factor),
                              .out_scale_factor = Floats(options.out_scale_factor),
                              .block_scales = block_scales,
                              .pattern = options.pattern,
                              .token_count = tokens,
                              .group_size = options.head_mapping ? 1 : heads / key_cache.size(1),
                              .tokens_each = tokens_each,
                              .behind = window,
                              .ahead = options.window_behind_only ? kNoWindow : window,
                              .scale = scale,
                              .out_scale = options.out_scale,
                              .soft_cap = options.soft_cap,
                              .causal = options.causal,
                              .base2_log = options.base2_log};
  if (device.kind == DeviceKind::kCpu) {
    checks.ascending("query_starts", params.query_starts, tokens);
    checks.ascending("page_starts", params.page_starts, params.page_table.columns());
    check_pages(checks, params);
    checks.within("head_mapping", params.head_mapping, caches.keys.heads);
    drop_even_mapping(params);
  }
  if (tokens * heads * requests > 0) launch(device, params);
}

}  // namespace tilewright
