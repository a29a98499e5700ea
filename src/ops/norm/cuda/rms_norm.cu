#include "ops/norm/cuda/normalize_row.cuh"

namespace tilewright::cuda {
namespace {

template <class In, class Out, Form kForm, int kKept>
__global__ void __launch_bounds__(kMaxThreads, 1)
    normalize_rows(const __grid_constant__ RmsNormParams params) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  normalize_row<In, kForm, kKept>(params, index, params.out.row<Out>(index));
}

template <class In, class Out>
void launch_for(const RmsNormParams& params, cudaStream_t stream) {
  const bool whole = params.out.aligned_to(kPerVector<In> * sizeof(Out));
  choose_form<In>(params, whole, [&]<Form kForm, int kKept>(const Grid& grid) {
    launch_kernel(normalize_rows<In, Out, kForm, kKept>, grid, stream, params);
  });
}

void launch(const RmsNormParams& params, cudaStream_t stream) {
  params.visit_types([&]<class In, class Out>() { launch_for<In, Out>(params, stream); });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(rms_norm, RmsNormParams, launch)

}  // namespace tilewright::cuda
