// Picks the decode kernel's engine. Each operand type's builds are in a source of their own.
#pragma once

#include "cuda/scratch.cuh"
#include "ops/attention/cuda/decode/kernel.cuh"
#include "ops/attention/cuda/decode/tensor_engine.cuh"

namespace tilewright::cuda {

/// For an engine that sums `width` channels at a time. The caller adds the scratch memory.
DecodeCall plan_decode(const AttentionBatch& batch, int64_t rows, int width);

template <class Engine>
void launch_engine(const AttentionBatch& batch, int64_t rows, cudaStream_t stream) {
  constexpr int kWidth = Engine::kWidth;
  DecodeCall call = plan_decode(batch, rows, kWidth);
  const int blocks = call.blocks.value();
  const Scratch scratch(stream, (2 * blocks * sizeof(PartialRow<kWidth>)) << call.task_row_bits);
  if (Engine::kUsesTensorCores) call.maps = describe_caches(batch.params, Reuse::kOnce);
  constexpr int kSharedBytes = sizeof(DecodeShared) + kDecodeWarps * Engine::kWarpBytes;
  call.partials = scratch.data();
  call.counters = scratch.counters();
  launch_kernel(decode_attention<Engine>,
                {.blocks = blocks, .threads = kDecodeThreads, .shared_bytes = kSharedBytes}, stream,
                call);
}

template <class Operand, class Stored, int kWidth>
void launch_for_width(const AttentionBatch& batch, int64_t rows, cudaStream_t stream) {
  const auto launch = [&]<Scope kScope>() {
    launch_engine<TensorEngine<Operand, Stored, kWidth, kScope>>(batch, rows, stream);
  };
  if (batch.has_pattern) return launch.template operator()<Scope::kAll>();
  if (batch.is_classic) return launch.template operator()<Scope::kClassic>();
  if (batch.params.head_mapping) return launch.template operator()<Scope::kAll>();
  launch.template operator()<Scope::kRows>();
}

template <class Operand, class Stored>
void launch_for_cache(const AttentionBatch& batch, int64_t rows, cudaStream_t stream) {
  const int64_t width = batch.params.widest();
  if constexpr (!Float8<Stored>) {  // A tile's rows are at least a slab.
    if (width <= 64) return launch_for_width<Operand, Stored, 64>(batch, rows, stream);
  }
  if (width <= 128) return launch_for_width<Operand, Stored, 128>(batch, rows, stream);
  launch_for_width<Operand, Stored, kWidestEngine>(batch, rows, stream);
}

template <class Operand>
void launch_tensor_decode(const AttentionBatch& batch, int64_t rows, cudaStream_t stream) {
  switch (batch.params.keys.dtype()) {
    case DType::kFloat8E4M3:
      return launch_for_cache<Operand, Float8E4M3>(batch, rows, stream);
    case DType::kFloat8E5M2:
      return launch_for_cache<Operand, Float8E5M2>(batch, rows, stream);
    default:
      return launch_for_cache<Operand, Operand>(batch, rows, stream);
  }
}

extern template void launch_tensor_decode<BFloat16>(const AttentionBatch&, int64_t, cudaStream_t);
extern template void launch_tensor_decode<Float16>(const AttentionBatch&, int64_t, cudaStream_t);

}  // namespace tilewright::cuda
