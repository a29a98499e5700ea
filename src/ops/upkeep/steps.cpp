// The small integer ops around a step.
#include <algorithm>

#include "core/checks.h"
#include "ops/launch.h"
#include "ops/upkeep/params.h"

namespace tilewright {
namespace {

// The largest value that all of these hold. An absent tensor holds any.
int64_t largest_in(std::initializer_list<const Tensor*> tensors) {
  const bool narrow = std::ranges::any_of(
      tensors, [](const Tensor* tensor) { return tensor->dtype == DType::kInt32; });
  return narrow ? std::numeric_limits<std::int32_t>::max() : std::numeric_limits<int64_t>::max();
}

void check_list(Checks& checks, const PageListOptions& list, const Tensor& page_table,
                int64_t requests) {
  if (!list.pages && !list.page_starts && !list.page_counts && !list.last_counts) return;
  checks.output("pages", list.pages).dtype(page_table.dtype).shape({kAnySize});
  checks.output("page_starts", list.page_starts).integer().shape({kAnySize});
  checks.output("page_counts", list.page_counts).integer().shape({requests});
  checks.output("last_counts", list.last_counts).integer().shape({requests});
  checks.require(list.page_starts.size(0) > requests, "page_starts",
                 "have more entries than there are requests", list.page_starts.size(0));
}

void check_requests(const Checks& checks, const AdvanceRequestsParams& params) {
  checks.within("key_counts", params.key_counts, params.position_limit);
  int64_t pages = 0;
  for (int64_t request = 0; request < params.sampled.count(); ++request) {
    const int64_t token = params.sampled[request];
    const int64_t page = params.page_at(request, params.key_counts[request]);
    checks.require(params.holds_token(token), "sampled", "fit the dtype of `tokens`", token);
    checks.require(page < params.page_limit, "page_table",
                   "give slots that fit the dtype of `slots`", page);
    pages += params.key_counts[request] / params.page_size + 1;
  }
  if (params.page_starts && pages > params.list_limit) {
    checks.fail("pages", text("have room for ", pages), text(params.list_limit));
  }
}

}  // namespace

void advance_requests(const Tensor& tokens, const Tensor& positions, const Tensor& slots,
                      const Tensor& key_counts, const Tensor& sampled, const Tensor& page_table,
                      int64_t page_size, const PageListOptions& list) {
  Checks checks(AdvanceRequestsParams::kName);
  checks.output("tokens", tokens).integer().shape({kAnySize});
  checks.output("positions", positions).integer().shape({tokens.size(0)});
  checks.output("slots", slots).integer().shape({tokens.size(0)});
  checks.input("sampled", sampled).integer().shape({kAnySize});
  const int64_t requests = sampled.size(0);
  checks.require(requests <= tokens.size(0), "sampled", "be no longer than `tokens`", requests);
  checks.output("key_counts", key_counts).integer().shape({requests});
  checks.input("page_table", page_table).integer().shape({kAnySize, kAnySize});
  checks.require(page_table.size(0) >= requests, "page_table", "have a row for each request",
                 page_table.size(0));
  checks.require(page_size > 0, "page_size", "be positive", page_size);
  check_list(checks, list, page_table, requests);
  const Device device = checks.finish();
  const int64_t largest =
      largest_in({&positions, &key_counts, &list.page_counts, &list.last_counts});
  const int64_t columns = page_table.size(1);
  const AdvanceRequestsParams params{
      .tokens = Integers(tokens),
      .positions = Integers(positions),
      .slots = Integers(slots),
      .key_counts = Integers(key_counts),
      .sampled = Integers(sampled),
      .page_table = IntegerTable(page_table),
      .pages = Integers(list.pages),
      .page_starts = Integers(list.page_starts),
      .page_counts = Integers(list.page_counts),
      .last_counts = Integers(list.last_counts),
      .page_size = page_size,
      .position_limit = columns > largest / page_size ? largest : columns * page_size,
      .page_limit = largest_in({&slots}) / page_size,
      .token_limit = largest_in({&tokens}),
      .list_limit = std::min(list.pages.numel(), largest_in({&list.page_starts}))};
  if (device.kind == DeviceKind::kCpu) check_requests(checks, params);
  launch(device, params);
}

void mask_vocabulary(const Tensor& out, const Tensor& outside, const Tensor& ids,
                     const VocabularyShard& shard) {
  Checks checks(MaskVocabularyParams::kName);
  checks.input("ids", ids).integer();
  checks.output("out", out).like(ids);
  checks.output("outside", outside).dtype(DType::kBool).shape(std::span(ids.shape).first(ids.rank));
  const auto check = [&](const char* name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
      checks.fail(name, text("be ", least, " to ", most), text(value));
  };
  const int64_t largest = largest_in({&ids});
  check("start", shard.start, 0, largest);
  check("end", shard.end, shard.start, largest);
  if (shard.added_start != 0 || shard.added_end != 0) {
    check("added_start", shard.added_start, shard.end, largest);
    check("added_end", shard.added_end, shard.added_start, largest);
  }
  const int64_t rows = shard.end - shard.start + (shard.added_end - shard.added_start);
  check("padding", shard.padding, 0, largest - rows);
  const Device device = checks.finish({{out, ids}});
  if (ids.numel() == 0) return;
  launch(device, MaskVocabularyParams{.out = Rows::elements_of(out),
                                      .outside = Rows::elements_of(outside),
                                      .ids = Rows::elements_of(ids),
                                      .shard = shard});
}

int cuda_attribute(int64_t attribute, int64_t device) {
  constexpr int64_t kLargest = std::numeric_limits<int>::max();
  const Checks checks(CudaAttributeParams::kName);
  checks.require(attribute > 0 && attribute <= kLargest, "attribute", "be a cudaDeviceAttr",
                 attribute);
  checks.require(device <= kLargest, "device", "be a GPU's index", device);
  int value = 0;
  cuda::dispatch(
      CudaAttributeParams{static_cast<int>(attribute), &value},
      {.kind = DeviceKind::kCuda, .index = static_cast<int>(std::max<int64_t>(device, -1))});
  return value;
}

}  // namespace tilewright
