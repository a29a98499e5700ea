#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/latent/kernel.cuh"
#include "ops/attention/cuda/latent/paged_keys.cuh"

namespace tilewright::cuda {

bool suits_latent(const PagedAttentionParams& params, DType operand) {
  const PagedCache& keys = params.keys;
  return params.values_in_keys() && keys.heads == 1 && keys.width > kWidestPrefill &&
         keys.width <= kLatentChannels && params.values.width <= kLatentValues &&
         operand != DType::kFloat32 && params.query.dtype == operand && keys.dtype() == operand &&
         size_of(params.out.dtype) > 1 && !params.head_mapping && params.pattern.block == 0;
}

void launch_latent(const PagedAttentionParams& params, DType operand, cudaStream_t stream) {
  LatentCall call = plan_latent(params, params.request_count(),
                                params.page_table.columns() * params.keys.page_size);
  const bool read_once =
      params.token_count * params.group_size <= params.request_count() * kLatentRows;
  call.maps = describe_caches(params, read_once ? Reuse::kOnce : Reuse::kOften);
  operand == DType::kBFloat16 ? run_latent<BFloat16, PagedKeys>(call, stream)
                              : run_latent<Float16, PagedKeys>(call, stream);
}

}  // namespace tilewright::cuda
