#include "tilewright/latent_cache.h"

#include "core/checks.h"
#include "ops/latent_cache/params.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

int64_t check_key(Checks& checks, const Tensor& key) {
  checks.input("key", key).dtype(DType::kBFloat16).shape({kAnySize, LatentToken::kWidth}).dense();
  return key.size(0);
}

void check_planes(const Argument& values, const Argument& rope, const Argument& scales,
                  int64_t tokens) {
  values.dtype(DType::kFloat8E4M3).shape({tokens, LatentToken::kValues}).dense();
  rope.dtype(DType::kBFloat16).shape({tokens, LatentToken::kRope}).dense();
  scales.dtype(DType::kUInt8).shape({tokens, LatentToken::kTiles}).dense();
}

// Declares the last tensors of a call that writes to a cache, and ends its checks.
std::pair<Device, LatentPages> finish_with_pages(Checks& checks, const Tensor& cache,
                                                 const Tensor& slots, int64_t tokens,
                                                 int64_t page_size) {
  checks.output("cache", cache).dtype(DType::kUInt8).shape({kAnySize, kAnySize}).dense();
  checks.input("slots", slots).integer().shape({tokens});
  const int64_t room = cache.size(1) / (LatentToken::kDataBytes + LatentToken::kScaleBytes);
  if (page_size < 1 || page_size > room) {
    checks.fail("page_size", text("be 1 to ", room, ", which a row of `cache` can hold"),
                text(page_size));
  }
  const Device device = checks.finish();
  if (device.kind == DeviceKind::kCpu) checks.below("slots", slots, cache.size(0) * page_size);
  const List pages(static_cast<std::byte*>(cache.data), cache.dtype, cache.size(0),
                   cache.stride(0));
  return {device, {.pages = pages, .page_size = page_size, .slots = Integers(slots)}};
}

}  // namespace

void quantize_latent(const Tensor& values, const Tensor& rope, const Tensor& scales,
                     const Tensor& key) {
  Checks checks(QuantizeLatentParams::kName);
  const int64_t tokens = check_key(checks, key);
  check_planes(checks.output("values", values), checks.output("rope", rope),
               checks.output("scales", scales), tokens);
  const Device device = checks.finish();
  if (tokens == 0) return;
  launch(device, QuantizeLatentParams{.target = {Rows(values), Rows(rope), Rows(scales)},
                                      .key = Rows(key)});
}

void store_latent(const Tensor& cache, const Tensor& values, const Tensor& rope,
                  const Tensor& scales, const Tensor& slots, int64_t page_size) {
  Checks checks(StoreLatentParams::kName);
  const Argument first = checks.input("values", values);
  const int64_t tokens = values.size(0);
  check_planes(first, checks.input("rope", rope), checks.input("scales", scales), tokens);
  const auto [device, pages] = finish_with_pages(checks, cache, slots, tokens, page_size);
  if (tokens == 0) return;
  launch(device,
         StoreLatentParams{.target = pages, .source = {Rows(values), Rows(rope), Rows(scales)}});
}

void write_latent_cache(const Tensor& cache, const Tensor& key, const Tensor& slots,
                        int64_t page_size) {
  Checks checks(WriteLatentCacheParams::kName);
  const int64_t tokens = check_key(checks, key);
  const auto [device, pages] = finish_with_pages(checks, cache, slots, tokens, page_size);
  if (tokens > 0) launch(device, WriteLatentCacheParams{.target = pages, .key = Rows(key)});
}

}  // namespace tilewright
