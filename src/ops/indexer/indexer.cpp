#include "tilewright/indexer.h"

#include "core/checks.h"
#include "ops/indexer/params.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

constexpr int64_t kMaxKeys = int64_t{1} << 30;

// Returns the number of requests.
int64_t check_requests(Checks& checks, const Tensor& keys, int64_t tokens,
                       const IndexerOptions& options) {
  const auto& [table, key_counts, key_ends, query_ends, query_counts, causal, query_scales,
               key_scales] = options;
  checks.optional_input("page_table", table).integer().shape({kAnySize, kAnySize});
  checks.optional_input("key_ends", key_ends).integer().shape({kAnySize});
  checks.require(!key_ends || !(table || key_counts), "key_ends",
                 "come without `page_table` and `key_counts`", "one of them too");
  checks.require(!key_ends || keys.size(0) == 1, "keys", "be one page with `key_ends`",
                 keys.size(0));
  checks.require(!table || key_counts, "key_counts", "be given with `page_table`", "none");
  checks.require(!query_ends || !query_counts, "query_counts", "come without `query_ends`", "both");
  const Tensor& by_request = key_ends ? key_ends : keys;
  const int64_t requests = (table ? table : by_request).size(0);
  checks.optional_input("key_counts", key_counts).integer().shape({requests});
  checks.optional_input("query_ends", query_ends).integer().shape({requests});
  checks.optional_input("query_counts", query_counts).integer().shape({requests});
  if (requests == 0 ? tokens > 0 : !query_ends && tokens % requests != 0) {
    checks.fail("query", text("have the same number of tokens for each of ", requests, " requests"),
                text(tokens));
  }
  return requests;
}

void check_scales(Checks& checks, const char* name, const Tensor& scales, const Tensor& codes) {
  checks.optional_input(name, scales).floating().shape({codes.size(0), codes.size(1)});
  const bool needed = codes.dtype == DType::kInt8;
  checks.require(static_cast<bool>(scales) == needed, name, "be given for int8, and only then",
                 needed ? "none" : "one");
}

void check_ends(const Checks& checks, const char* name, const Integers& ends, int64_t total) {
  checks.within(name, ends, total + 1);
  for (int64_t i = 1; i < ends.count(); ++i) {
    checks.require(ends[i] >= ends[i - 1], name, "never fall", ends[i]);
  }
}

void check_values(const Checks& checks, const SelectKeysParams& params) {
  const IndexedBatch& batch = params.batch;
  check_ends(checks, "query_ends", batch.query_ends, batch.tokens);
  check_ends(checks, "key_ends", batch.key_ends, batch.max_keys);
  checks.within("query_counts", batch.query_counts, batch.tokens / batch.requests + 1);
  checks.within("key_counts", batch.key_counts, batch.max_keys + 1);
  if (batch.max_keys == 0 || batch.page_table.columns() == 0) return;
  for (int64_t request = 0; request < batch.requests; ++request) {
    const Range used = {0, ceil_div(batch.key_counts[request], params.page_size)};
    checks.within("page_table", batch.page_table.row(request, used), params.pages.count());
  }
}

List rows_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data), tensor.dtype, tensor.size(0),
          tensor.stride(0) * size_of(tensor.dtype)};
}

}  // namespace

void select_keys(const Tensor& positions, const Tensor& query, const Tensor& weights,
                 const Tensor& keys, const IndexerOptions& options) {
  Checks checks(SelectKeysParams::kName);
  checks.input("query", query)
      .dtype({DType::kBFloat16, DType::kFloat16, DType::kInt8})
      .shape({kAnySize, kAnySize, kAnySize})
      .dense();
  checks.require(query.size(1) > 0 && query.size(2) > 0, "query", "have heads and channels",
                 "none");
  const int64_t tokens = query.size(0);
  checks.output("positions", positions).dtype(DType::kInt32).shape({tokens, kAnySize}).dense();
  checks.input("weights", weights).floating().shape({tokens, query.size(1)});
  checks.input("keys", keys).dtype(query.dtype).shape({kAnySize, kAnySize, query.size(2)}).dense();
  check_scales(checks, "query_scales", options.query_scales, query);
  check_scales(checks, "key_scales", options.key_scales, keys);
  const int64_t requests = check_requests(checks, keys, tokens, options);
  const int64_t max_keys = keys.size(1) * (options.page_table ? options.page_table.size(1) : 1);
  checks.require(max_keys <= kMaxKeys, "keys", "have at most 2^30 for a request", max_keys);
  const Device device = checks.finish();
  if (positions.numel() == 0) return;

  const SelectKeysParams params{.positions = rows_of(positions),
                                .count = positions.size(1),
                                .batch = {.requests = requests,
                                          .tokens = tokens,
                                          .max_keys = max_keys,
                                          .page_table = IntegerTable(options.page_table),
                                          .key_counts = Integers(options.key_counts),
                                          .key_ends = Integers(options.key_ends),
                                          .query_ends = Integers(options.query_ends),
                                          .query_counts = Integers(options.query_counts),
                                          .causal = options.causal},
                                .query = Rows(query),
                                .heads = query.size(1),
                                .size = query.size(2),
                                .weights = FloatTable(weights),
                                .query_scales = FloatTable(options.query_scales),
                                .pages = rows_of(keys),
                                .page_size = keys.size(1),
                                .key_stride = keys.stride(1) * size_of(keys.dtype),
                                .key_scales = FloatTable(options.key_scales)};
  if (device.kind == DeviceKind::kCpu) check_values(checks, params);
  launch(device, params);
}

}  // namespace tilewright
