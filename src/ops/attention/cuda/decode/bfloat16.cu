#include "ops/attention/cuda/decode/launch.cuh"

namespace tilewright::cuda {

template void launch_tensor_decode<BFloat16>(const AttentionBatch&, int64_t, cudaStream_t);

}  // namespace tilewright::cuda
