// The one driver of quantised and grouped products. A group of warps loads, and two multiply with
// an engine. The weight is the left operand, decoded into registers, so a tile is 64 channels for
// each group by as few as 16 tokens.
#pragma once

#include "ops/quantized_linear/cuda/product/kernels.cuh"

#include "ops/quantized_linear/cuda/product/finisher.cuh"
#include "ops/quantized_linear/cuda/product/producer.cuh"
#include "ops/quantized_linear/cuda/weights/blocks.cuh"

namespace tilewright::cuda {

/// An engine is made once from the call and its warp's number in a part. Its `multiply` takes a
/// tile through the rings, and `channels` says whose sums a lane then has.
template <class Engine, int kTokens>
TILEWRIGHT_DEVICE void consume(const ProductCall& call, ProductShared& shared, int consumer_warp) {
  using Sum = typename Engine::Sum;
  Feed<typename Engine::Operand, kTokens, slabs_in_slot(kTokens, Engine::kSlabs)> feed(
      call, shared, consumer_warp);
  const Engine engine(call, feed.warp());
  // All else that consumers do in global memory follows what producers bring, and they have waited.
  if (call.weight.lookup_bytes > 0) {
    await_inputs();
    load_lookup(call.weight, consumer_warp * kWarp + lane_index(), kConsumerThreads);
    sync_consumers();
  }

  Cursor terms;
  unsigned chunks = 0;
  shared.tiles.for_each([&](const Tile& tile, const Tile& stored) TILEWRIGHT_INLINED {
    Sum sums[kTokens / 2] = {};
    pin(sums);
    engine.multiply(feed, tile, sums);
    shared.terms_ring.wait_for(terms);
    TileFinisher<typename Engine::Operand, Sum, kTokens>(
        call, stored, terms_of<kTokens>(call, terms), consumer_warp)
        .finish(sums, engine.channels(feed.warp()), chunks);
    shared.terms_ring.emptied[terms.slot].arrive();
    terms.advance(terms_slots(kTokens));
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
  const int warp = warp_index();
  const int sharers = call.schedule.sharers;
  if (warp == 0) shared.x_ring.initialize(1, sharers * kConsumerWarps);
  if (warp == 1) shared.stage_ring.initialize(kWarp, kConsumerWarps);
  if (warp == 2) shared.terms_ring.initialize(1, kConsumerWarps);
  if (threadIdx.x == 3 * kWarp) shared.tiles.initialize(kProductThreads / kWarp - 1);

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
