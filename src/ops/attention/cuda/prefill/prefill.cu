// Attention for requests with many rows, whose time goes to the tensor cores. A block stays on its
// multiprocessor: one group of warps loads, and two multiply.
#include "cuda/scratch.cuh"
#include "ops/attention/cuda/kernels.cuh"
#include "ops/attention/cuda/prefill/consumer.cuh"
#include "ops/attention/cuda/prefill/producer.cuh"

namespace tilewright::cuda {
namespace {

template <class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_attention(const __grid_constant__ PrefillCall call) {
  auto& shared = dynamic_shared<typename Layout::Shared>();
  if (threadIdx.x == 0) {
    shared.task_ring.initialize(kGroupWarps, kConsumerWarps);
    shared.key_ring.initialize(kGroupWarps, kConsumerWarps);
    shared.value_ring.initialize(kGroupWarps, kConsumerWarps);
    for (auto& slot : shared.raw_arrived) {
      for (Barrier& barrier : slot) barrier.initialize(1);
    }
    call.maps.prefetch();
    fence_async_proxy();
  }
  __syncthreads();
  await_inputs();
  if (warp_index() < kGroupWarps) {
    shrink_registers<504 - kConsumerGroups * Layout::kConsumerRegisters>();
    PrefillProducer<Layout>(call, shared).run();
  } else {
    grow_registers<Layout::kConsumerRegisters>();
    PrefillConsumer<Layout>(call, shared).run();
  }
}

template <class Operand, int kWidth>
void launch_as(const AttentionBatch& batch, cudaStream_t stream) {
  using Layout = PrefillLayout<Operand, kWidth>;
  const Scratch scratch(stream, 0);
  launch_kernel(
      prefill_attention<Layout>,
      {.blocks = multiprocessor_count(),
       .threads = kPrefillThreads,
       .shared_bytes = sizeof(typename Layout::Shared)},
      stream, PrefillCall{describe_caches(batch.params, Reuse::kOften), batch, scratch.counters()});
}

template <class Operand>
void launch_for(const AttentionBatch& batch, cudaStream_t stream) {
  const int64_t width = batch.params.widest();
  if (width <= 64) return launch_as<Operand, 64>(batch, stream);
  if (width <= 128) return launch_as<Operand, 128>(batch, stream);
  launch_as<Operand, kWidestPrefill>(batch, stream);
}

}  // namespace

void launch_prefill(const AttentionBatch& batch, DType operand, cudaStream_t stream) {
  if (operand == DType::kBFloat16) return launch_for<BFloat16>(batch, stream);
  if (operand == DType::kFloat16) return launch_for<Float16>(batch, stream);
  launch_as<Float8E4M3, kWidestFloat8Prefill>(batch, stream);
}

}  // namespace tilewright::cuda
