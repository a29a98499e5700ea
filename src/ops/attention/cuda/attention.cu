// Sends each request to the kernel that suits it. Lengths are on the device, so the host goes by
// the batch's shape; every choice is right for any lengths.
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/output.cuh"

namespace tilewright::cuda {
namespace {

/// With more rows than this, the prefill kernel takes a key in less time than the decode kernel.
constexpr int64_t kMostDecodeRows = 32;

bool has_vector_rows(const HeadRows& rows, int64_t width) {
  return rows.aligned_to(kVectorBytes) && width * size_of(rows.dtype) % kVectorBytes == 0;
}

bool has_vector_rows(const PagedCache& cache) {
  return cache.width > 0 && has_vector_rows(cache.pages, cache.width) &&
         cache.row_stride % kVectorBytes == 0;
}

/// The 16-bit type that holds both queries and cache exactly, or f32 if tensor cores cannot serve.
DType operand_of(const PagedAttentionParams& params) {
  const DType query = params.query.dtype;
  const DType cache = params.keys.dtype();
  if (!has_vector_rows(params.query, params.keys.width) || !has_vector_rows(params.keys) ||
      !has_vector_rows(params.values)) {
    return DType::kFloat32;
  }
  if (is_float8(query)) return is_float8(cache) ? DType::kFloat16 : cache;
  return cache == query || is_float8(cache) ? query : DType::kFloat32;
}

void launch(const PagedAttentionParams& params, cudaStream_t stream) {
  const int64_t tokens = params.token_count;
  const int64_t requests = params.request_count();
  const int64_t all_rows = tokens * params.group_size * params.group_count();
  const int64_t width = params.widest();
  if (std::max({all_rows, requests, params.keys.page_count, params.keys.page_size,
                width * params.group_size * params.group_count()}) > kMaxAttentionIndex) {
    throw ValueError("a GPU takes at most 2^30 query rows, channels, pages and slots in a page");
  }
  const DType operand = operand_of(params);
  if (suits_latent(params, operand)) return launch_latent(params, operand, stream);
  const int64_t mean_rows = ceil_div(tokens, requests) * params.group_size;
  const bool only_decodes =
      params.keys.is_classic() || params.pattern.block > 0 || params.head_mapping;
  const bool can_prefill = !only_decodes && operand != DType::kFloat32 && width <= kWidestPrefill &&
                           params.out.aligned_to(kQuad * size_of(params.out.dtype));
  const bool all_short =
      mean_rows <= kMostDecodeRows && (tokens < requests || tokens % requests == 0);
  // The prefill kernel does not split keys, so it needs enough rows to go round.
  const bool too_few = all_rows <= kMostDecodeRows * multiprocessor_count();
  Span rows = {1, kMaxAttentionIndex + 1};
  if (!can_prefill || all_short || too_few) {
    return launch_decode({params, rows}, operand, mean_rows, stream);
  }

  if (params.query_starts && requests > 1 && params.group_size <= kMostDecodeRows) {
    rows.begin = kMostDecodeRows + 1;
    launch_decode({params, {1, rows.begin}}, operand, params.group_size, stream);
  }
  const bool all_e4m3 = params.query.dtype == DType::kFloat8E4M3 &&
                        params.keys.dtype() == DType::kFloat8E4M3 && width <= kWidestFloat8Prefill;
  launch_prefill({params, rows}, all_e4m3 ? DType::kFloat8E4M3 : operand, stream);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(paged_attention, PagedAttentionParams, launch)

}  // namespace tilewright::cuda
