// The host's part in latent attention, whatever the keys are.
#pragma once

#include "ops/attention/cuda/latent/layout.cuh"

namespace tilewright::cuda {

/// For `requests` that have at most `most_keys` keys each.
LatentCall plan_latent(const PagedAttentionParams& params, int64_t requests, int64_t most_keys);

/// Finishes the tasks that several blocks shared.
void merge_parts(const LatentCall& call, cudaStream_t stream);

}  // namespace tilewright::cuda
