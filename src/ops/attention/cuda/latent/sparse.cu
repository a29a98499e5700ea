#include "core/checks.h"
#include "ops/attention/cuda/latent/kernel.cuh"
#include "ops/attention/cuda/latent/selected_keys.cuh"

namespace tilewright::cuda {
namespace {

int64_t most_keys(const Selection& selection) {
  return round_up(selection.indices.columns() * selection.block_size, kLatentKeys);
}

void check_limits(const SparseAttentionParams& sparse, int64_t channels) {
  const PagedAttentionParams& params = sparse.attention;
  const DType stored = sparse.first.packed() ? DType::kBFloat16 : params.keys.dtype();
  if (stored == DType::kFloat32 || params.query.dtype != stored) {
    throw ValueError(
        "a GPU takes a bf16 or f16 `query` and caches of its dtype, or bf16 with packed pages");
  }
  if (channels > kLatentChannels || params.values.width > kLatentValues) {
    throw ValueError(text("a GPU takes keys of up to 576 channels and values of up to 512, got ",
                          channels, " and ", params.values.width));
  }
  if (std::max({params.token_count * params.group_size, sparse.first.slot_count(),
                sparse.extra.slot_count(), most_keys(sparse.first) + most_keys(sparse.extra)}) >=
      kMaxAttentionIndex) {
    throw ValueError("a GPU takes fewer than 2^30 query rows, slots and keys of a token");
  }
}

void launch(const SparseAttentionParams& sparse, cudaStream_t stream) {
  // The batch gives the softmax its rows, and knows no requests.
  PagedAttentionParams params = sparse.attention;
  params.log_sum_exp = {};
  params.query_starts = {};
  const int64_t channels = round_up(params.keys.width, kPerVector<BFloat16>) + sparse.rope.width;
  check_limits(sparse, channels);
  const LatentCall plan =
      plan_latent(params, params.token_count, most_keys(sparse.first) + most_keys(sparse.extra));
  const int64_t tasks_each =
      ceil_div(params.group_size, int64_t{plan.team_size.value()} * kLatentRows);
  SparseCall call{plan,
                  sparse,
                  {Divisor(sparse.first.cache.page_size), Divisor(sparse.extra.cache.page_size)},
                  Divisor(sparse.first.block_size),
                  Divisor(tasks_each * plan.same_length),
                  sparse.first.cache.pages.aligned_to(kVectorBytes) &&
                      sparse.extra.cache.pages.aligned_to(kVectorBytes)};
  call.has_rest = channels > kLatentValues;
  call.values_apart = !params.values_in_keys();
  call.query_rope = sparse.query_rope;
  call.rope_width = static_cast<int>(sparse.rope.width);
  call.sinkless_log_sum = sparse.attention.log_sum_exp;
  if (sparse.first.packed()) return run_latent<BFloat16, SelectedKeys<true>>(call, stream);
  params.query.dtype == DType::kBFloat16 ? run_latent<BFloat16, SelectedKeys<false>>(call, stream)
                                         : run_latent<Float16, SelectedKeys<false>>(call, stream);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(sparse_attention, SparseAttentionParams, launch)

}  // namespace tilewright::cuda
