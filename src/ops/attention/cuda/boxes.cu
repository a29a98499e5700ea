#include "ops/attention/cuda/boxes.cuh"

namespace tilewright::cuda {
namespace {

std::uint64_t wide(int64_t value) { return static_cast<std::uint64_t>(value); }

std::optional<CUtensorMap> describe(const PagedCache& cache) {
  if (cache.page_size < kBoxKeys) return std::nullopt;
  return describe_array(
      cache.pages.data,
      {wide(cache.row_bytes), wide(cache.page_size), wide(cache.heads), wide(cache.page_count)},
      {wide(cache.row_stride), wide(cache.pages.head_stride), wide(cache.pages.token_stride)},
      kBoxKeys);
}

// A classic page of keys has a row for each vector of channels.
std::optional<CUtensorMap> describe_classic_keys(const PagedCache& cache) {
  const int64_t row_bytes = cache.page_size * kVectorBytes;
  return describe_array(
      cache.pages.data,
      {wide(row_bytes), wide(cache.width / cache.chunk), wide(cache.heads), wide(cache.page_count)},
      {wide(row_bytes), wide(cache.pages.head_stride), wide(cache.pages.token_stride)},
      kSlabBytes / kVectorBytes);
}

}  // namespace

CacheMaps describe_caches(const PagedAttentionParams& params, Reuse reuse) {
  if (params.keys.is_classic()) {  // Its values need no map.
    const auto keys = describe_classic_keys(params.keys);
    return keys ? CacheMaps{*keys, *keys, true, reuse} : CacheMaps{};
  }
  const auto keys = describe(params.keys);
  const auto values = describe(params.values);
  return keys && values ? CacheMaps{*keys, *values, true, reuse} : CacheMaps{};
}

}  // namespace tilewright::cuda
