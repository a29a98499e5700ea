#include "ops/attention/cuda/boxes.cuh"

namespace tilewright::cuda {
namespace {

std::optional<CUtensorMap> describe(const PagedCache& cache) {
  const auto wide = [](int64_t value) { return static_cast<std::uint64_t>(value); };
  if (cache.page_size < kBoxKeys || cache.is_classic()) return std::nullopt;
  return describe_array(
      cache.pages.data,
      {wide(cache.row_bytes), wide(cache.page_size), wide(cache.heads), wide(cache.page_count)},
      {wide(cache.row_stride), wide(cache.pages.head_stride), wide(cache.pages.token_stride)},
      kBoxKeys);
}

}  // namespace

CacheMaps describe_caches(const PagedAttentionParams& params, Reuse reuse) {
  const auto keys = describe(params.keys);
  const auto values = describe(params.values);
  return keys && values ? CacheMaps{*keys, *values, true, reuse} : CacheMaps{};
}

}  // namespace tilewright::cuda
