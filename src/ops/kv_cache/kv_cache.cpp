#include "tilewright/kv_cache.h"

#include <cmath>
#include <limits>

#include "formats/fp8.h"
#include "ops/kv_cache/params.h"
#include "ops/launch.h"

namespace tilewright {
namespace {

void check_scale(const Checks& checks, const char* name, float scale, DType cache) {
  if (is_float8(cache)) {
    checks.require(std::isnormal(scale) && scale > 0, name, "be positive and finite", scale);
  } else {
    checks.require(scale == 1, name, "be 1 unless the cache is fp8", scale);
  }
}

void check_slot_range(const Checks& checks, const MapSlotsParams& params) {
  for (int64_t request = 0; request + 1 < params.query_starts.count(); ++request) {
    const int64_t end = params.query_starts[request + 1];
    for (int64_t token = params.query_starts[request]; token < end; ++token) {
      const int64_t position = params.positions[token];
      if (position < 0) continue;
      const int64_t column = position / params.page_size;
      if (column >= params.page_table.columns()) {
        checks.fail("positions",
                    text("fall within the ", params.page_table.columns(), " pages of a request"),
                    text(position, " at index ", token));
      }
      const int64_t page = params.page_table(request, column);
      checks.require(page < params.page_limit, "page_table",
                     "give slots that fit the dtype of `slots`", page);
    }
  }
}

CachePair check_rows(const Argument& keys, const Argument& values, const Tensor& key_cache,
                     const Tensor& value_cache, const CacheOptions& options) {
  const int dense_dims = options.layout == Layout::kPacked ? 2 : 1;
  keys.shape({kAnySize, kAnySize, kAnySize, kAnySize}).dense(dense_dims);
  values.shape({key_cache.size(0), key_cache.size(1), key_cache.size(2), kAnySize})
      .dense(dense_dims);
  return {PagedCache(key_cache, options.layout, options.key_scale),
          PagedCache(value_cache, options.layout, options.value_scale)};
}

CachePair check_classic(const Argument& keys, const Argument& values, const Tensor& key_cache,
                        const Tensor& value_cache, const CacheOptions& options) {
  const int64_t chunk = PagedCache::kClassicChunkBytes / size_of(key_cache.dtype);
  keys.shape({kAnySize, kAnySize, kAnySize, kAnySize, chunk}).dense(3);
  values.shape({key_cache.size(0), key_cache.size(1), kAnySize, key_cache.size(3)}).dense(2);
  return {PagedCache::classic(key_cache, options.key_scale),
          PagedCache::classic(value_cache, options.value_scale)};
}

CachePair check_any_caches(const Checks& checks, const Argument& keys, const Argument& values,
                           const Tensor& key_cache, const Tensor& value_cache,
                           const CacheOptions& options) {
  values.dtype(key_cache.dtype);
  const bool classic = key_cache.rank == 5 && options.layout == Layout::kRows;
  const CachePair caches =
      (classic ? check_classic : check_rows)(keys, values, key_cache, value_cache, options);
  if (caches.keys.heads == 0 || caches.keys.page_size == 0 || caches.keys.width == 0) {
    checks.fail("key_cache", "have at least one head, slot and channel", shape_text(key_cache));
  }
  check_scale(checks, "key_scale", options.key_scale, key_cache.dtype);
  check_scale(checks, "value_scale", options.value_scale, key_cache.dtype);
  return caches;
}

void check_slot_scales(Checks& checks, const char* name, const Tensor& scales,
                       const PagedCache& cache) {
  if (cache.dtype() != DType::kInt8) {
    return checks.require(!scales, name, "come only with int8 caches", "a tensor");
  }
  checks.output(name, scales)
      .dtype(DType::kFloat32)
      .shape({cache.page_count, cache.heads, cache.page_size});
  checks.require(cache.layout == Layout::kRows, "layout", "be rows for int8 caches", "packed");
}

}  // namespace

CachePair check_caches(const Checks& checks, const Argument& keys, const Argument& values,
                       const Tensor& key_cache, const Tensor& value_cache,
                       const CacheOptions& options) {
  return check_any_caches(checks, keys.floating_or_float8(), values, key_cache, value_cache,
                          options);
}

void write_kv_cache(const Tensor& key_cache, const Tensor& value_cache, const Tensor& key,
                    const Tensor& value, const Tensor& slots, const CacheOptions& options,
                    const SlotScales& slot_scales) {
  Checks checks(WriteKvCacheParams::kName);
  const Argument keys = checks.output("key_cache", key_cache);
  if (key_cache.dtype != DType::kInt8) keys.floating_or_float8();
  const CachePair caches = check_any_caches(checks, keys, checks.output("value_cache", value_cache),
                                            key_cache, value_cache, options);
  const int64_t heads = key_cache.size(1);
  checks.input("key", key).floating().shape({kAnySize, heads, caches.keys.width}).dense();
  const int64_t tokens = key.size(0);
  checks.input("value", value).dtype(key.dtype).shape({tokens, heads, caches.values.width}).dense();
  checks.input("slots", slots).integer().shape({tokens});
  check_slot_scales(checks, "key_slot_scales", slot_scales.keys, caches.keys);
  check_slot_scales(checks, "value_slot_scales", slot_scales.values, caches.values);
  const Device device = checks.finish();
  const WriteKvCacheParams params{.key_cache = caches.keys,
                                  .value_cache = caches.values,
                                  .key = HeadRows(key),
                                  .value = HeadRows(value),
                                  .slots = Integers(slots),
                                  .key_scales = ScaleTable(slot_scales.keys),
                                  .value_scales = ScaleTable(slot_scales.values)};
  if (device.kind == DeviceKind::kCpu) {
    checks.below("slots", slots, caches.keys.page_count * caches.keys.page_size);
  }
  if (tokens > 0) launch(device, params);
}

void map_slots(const Tensor& slots, const Tensor& positions, const Tensor& page_table,
               const Tensor& query_starts, int64_t page_size) {
  Checks checks(MapSlotsParams::kName);
  checks.output("slots", slots).integer().shape({kAnySize});
  checks.input("positions", positions).integer().shape({kAnySize});
  checks.input("page_table", page_table).integer().shape({kAnySize, kAnySize});
  checks.input("query_starts", query_starts).integer().shape({kAnySize});
  checks.require(query_starts.size(0) > 0, "query_starts", "have requests + 1 entries", 0);
  checks.require(page_table.size(0) >= query_starts.size(0) - 1, "page_table",
                 "have a row for each request", page_table.size(0));
  checks.require(page_size > 0, "page_size", "be positive", page_size);
  const Device device = checks.finish();
  const int64_t largest_slot = slots.dtype == DType::kInt32
                                   ? std::numeric_limits<std::int32_t>::max()
                                   : std::numeric_limits<int64_t>::max();
  const MapSlotsParams params{.slots = Integers(slots),
                              .positions = Integers(positions),
                              .page_table = IntegerTable(page_table),
                              .query_starts = Integers(query_starts),
                              .page_size = page_size,
                              .page_limit = largest_slot / page_size};
  if (device.kind == DeviceKind::kCpu) {
    checks.ascending("query_starts", params.query_starts,
                     std::min(slots.size(0), positions.size(0)));
    check_slot_range(checks, params);
  }
  launch(device, params);
}

}  // namespace tilewright
