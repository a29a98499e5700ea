// The attention kernels, as the host sees them.
#pragma once

#include "ops/attention/cuda/batch.cuh"

namespace tilewright::cuda {

/// For requests with many rows. `operand` is bf16, f16 or e4m3.
void launch_prefill(const AttentionBatch& batch, DType operand, cudaStream_t stream);
inline constexpr int kWidestPrefill = 256;
inline constexpr int kWidestFloat8Prefill = 128;

/// For requests with few rows, though it serves any. `rows` is how many to expect of each.
/// `operand` is bf16 or f16, or f32 to do without the tensor cores.
void launch_decode(const AttentionBatch& batch, DType operand, int64_t rows, cudaStream_t stream);

/// For wide keys whose first channels are the values, if `suits_latent`.
void launch_latent(const PagedAttentionParams& params, DType operand, cudaStream_t stream);
bool suits_latent(const PagedAttentionParams& params, DType operand);

}  // namespace tilewright::cuda
