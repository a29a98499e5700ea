// A block takes one slice of one request's vocabulary, and counts the tokens that fall in it.
#include "cuda/guard.cuh"
#include "cuda/launch.cuh"
#include "ops/sampling/params.h"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kSlice = 8192;
constexpr unsigned kInPrompt = 1U << 31;

struct Penalties {
  ApplyPenaltiesParams params;
  unsigned slices;
  Guard in_vocabulary{"apply_penalties: token ids must be below the vocabulary's size"};
  Guard divides{"apply_penalties: `repetition` must be positive and finite"};
  Guard finite{"apply_penalties: `frequency` and `presence` must be finite"};
};

template <class T>
__global__ void __launch_bounds__(kThreads) penalize(const __grid_constant__ Penalties work) {
  __shared__ unsigned counts[kSlice];
  const ApplyPenaltiesParams& params = work.params;
  const int64_t request = blockIdx.x / work.slices;
  const int64_t first = int64_t{blockIdx.x % work.slices} * kSlice;
  for (unsigned i = threadIdx.x; i < kSlice; i += kThreads) counts[i] = 0;
  await_inputs();

  const Penalty penalty = params.penalty_of(request);
  if (!work.divides.holds(is_divisor(penalty.repetition), penalty.repetition) ||
      !work.finite.holds(is_finite(penalty.frequency), penalty.frequency) ||
      !work.finite.holds(is_finite(penalty.presence), penalty.presence)) {
    return;
  }
  const auto for_each_in_slice = [&](const Integers& tokens, const auto& visit) {
    for (int64_t i = threadIdx.x; i < tokens.count(); i += kThreads) {
      const int64_t token = tokens[i];
      if (work.in_vocabulary.holds(token < params.vocabulary, token) &&
          Range{first, first + kSlice}.contains(token)) {
        visit(counts + (token - first));
      }
    }
  };
  __syncthreads();
  for_each_in_slice(params.prompt_tokens.row(request),
                    [](unsigned* count) { atomicOr(count, kInPrompt); });
  for_each_in_slice(params.generated_tokens.row(request),
                    [](unsigned* count) { atomicAdd(count, 1); });
  __syncthreads();

  T* const logits = params.logits.row<T>(request) + first;
  for (unsigned i = threadIdx.x; i < kSlice; i += kThreads) {
    if (counts[i] == 0) continue;
    const auto count = static_cast<int>(counts[i] & ~kInPrompt);
    logits[i] = static_cast<T>(penalty.applied_to(static_cast<float>(logits[i]), count));
  }
}

void launch(const ApplyPenaltiesParams& params, cudaStream_t stream) {
  const auto slices = static_cast<unsigned>(ceil_div(params.vocabulary, kSlice));
  visit_float(params.logits.dtype(), [&]<class T>() {
    launch_kernel(penalize<T>, {.blocks = params.logits.count() * slices, .threads = kThreads},
                  stream, Penalties{params, slices});
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(apply_penalties, ApplyPenaltiesParams, launch)

}  // namespace tilewright::cuda
