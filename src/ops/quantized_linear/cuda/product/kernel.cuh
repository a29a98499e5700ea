// The one driver of quantised products. A group of warps loads, and two multiply with an engine.
// The weight is the left operand, decoded into registers, so a tile is 64 channels for each group
// by as few as 16 tokens.
#pragma once

#include "ops/quantized_linear/cuda/product/kernels.cuh"

#include "ops/quantized_linear/cuda/product/finisher.cuh"
#include "ops/quantized_linear/cuda/product/producer.cuh"
#include "ops/quantized_linear/cuda/weights/blocks.cuh"

namespace tilewright::cuda {

template <class Engine, int kTokens>
TILEWRIGHT_DEVICE void consume(const ProductCall& call, ProductShared& shared, int consumer_warp) {
  using Sum = typename Engine::Sum;
  Feed<typename Engine::Operand, kTokens, slabs_in_slot(kTokens, Engine::kSlabs)> feed(
      call, shared, consumer_warp);
  // All else that consumers do in global memory follows what producers bring, and they have waited.
  if (call.weight.lookup_bytes > 0) {
    await_inputs();
    load_lookup(call.weight, consumer_warp * kWarp + lane_index(), kConsumerThreads);
    sync_consumers();
  }
  if (consumer_warp == 0) shared.touched = touch_parameters(call);

  unsigned tiles = 0;
  unsigned chunks = 0;
  call.schedule.for_each_tile([&](const Tile& tile) TILEWRIGHT_INLINED {
    Sum sums[kTokens / 2] = {};
    pin(sums);
    const LaneChannels own = Engine::run(feed, tile, sums);
    shared.terms_ring.wait_for(tiles);
    TileFinisher<Sum, kTokens>(call, tile, shared.terms[tiles % 2], consumer_warp)
        .finish(sums, own, chunks);
    shared.terms_ring.release(tiles++);
  });
  // The other blocks may still read this one's sums, or arrive at its barriers.
  if (cluster_blocks() > 1) meet_cluster();
}

template <class Engine, int kTokens>
__global__ void __launch_bounds__(kProductThreads, blocks_together(kTokens))
    quantized_product(const __grid_constant__ ProductCall call) {
  constexpr bool kAlone = blocks_together(kTokens) == 1;
  __shared__ ProductShared own_shared;
  auto& shared = shared_at<ProductShared>(kept_address(&own_shared));
  const int sharers = call.schedule.sharers;
  const int warp = warp_index();
  if (warp == 0) shared.x_ring.initialize(1, sharers * kConsumerWarps);
  if (warp == 1) shared.stage_ring.initialize(kWarp, kConsumerWarps);
  if (threadIdx.x == 2 * kWarp) shared.terms_ring.initialize(1, kConsumerWarps);

  fence_async_proxy();
  sharers > 1 ? sync_cluster() : __syncthreads();
  if (warp < kGroupWarps) {
    shrink_registers<kAlone ? 56 : 48>();
    ProductProducer(call, shared)
        .run<typename Engine::Operand, kTokens, slabs_in_slot(kTokens, Engine::kSlabs)>(warp);
  } else {
    grow_registers<kAlone ? 224 : 96>();
    consume<Engine, kTokens>(call, shared, warp - kGroupWarps);
  }
}

template <class Engine, int... kTokens>
ProductKernels kernels_of() {
  static constexpr ProductKernel kKernels[] = {
      {kTokens, slabs_in_slot(kTokens, Engine::kSlabs), quantized_product<Engine, kTokens>}...};
  return kKernels;
}

}  // namespace tilewright::cuda
