// A warp takes 32 chunks of one token. Its lanes look up a route each and share what they found, so
// a thread waits for memory twice: for the positions, and for eight rows at a time.
#include "cuda/chunk.cuh"
#include "cuda/divisor.cuh"
#include "cuda/guard.cuh"
#include "cuda/team.cuh"
#include "ops/linear/cuda/epilogue.cuh"
#include "ops/routing/cuda/routing.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kRowsTogether = 8;

struct Combine {
  CombineRoutesParams params;
  LayerTerms layer;
  Divisor warps_per_token;
  Guard in_rows{"combine_routes: `positions` must stay within `rows`"};

  [[nodiscard]] TILEWRIGHT_DEVICE int64_t position(int64_t token, int64_t slot) const {
    const RouteIds& unsorted = layer.unsorted;
    if (!unsorted.ids) return params.position(token, slot);
    const int64_t route = (token - params.tokens.begin) * params.routes + slot;
    return unsorted.experts.contains(unsorted.id_of(route)) ? route : -1;
  }
};

/// `kWhole` promises rows of whole, aligned chunks.
template <class T, bool kWhole>
__global__ void __launch_bounds__(kMinThreads) combine(const __grid_constant__ Combine work) {
  constexpr int kCount = kPerVector<T>;
  const CombineRoutesParams& params = work.params;
  const unsigned warp = blockIdx.x * (kMinThreads / kWarp) + warp_index();
  const int64_t token = params.tokens.begin + warp / work.warps_per_token;
  const int64_t column = (int64_t{warp % work.warps_per_token} * kWarp + lane_index()) * kCount;
  const int64_t count = params.width - column;
  await_inputs();
  if (token >= params.tokens.end) return;
  Values<kCount> sums{};
  for (int64_t first = 0; first < params.routes; first += kRowsTogether) {
    const int64_t slot = first + lane_index();
    const bool looks = lane_index() < kRowsTogether && slot < params.routes;
    const int64_t position = looks ? work.position(token, slot) : -1;
    const float given = looks ? params.weight(token, slot) : 0.0F;
    const bool adds = work.in_rows.holds(position < params.rows.count(), position) && position >= 0;
    const T* const own = adds ? params.rows.row<T>(position) : nullptr;
    Chunk<T, kCount> chunks[kRowsTogether] = {};
#pragma unroll
    for (int i = 0; i < kRowsTogether; ++i) {
      const T* const row = from_lane(own, i);
      if (row != nullptr && count > 0) {
        chunks[i] = load_chunk<kCount>(row + column, whole_if<kWhole>(count));
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsTogether; ++i) {
      const float weight = from_lane(adds ? given : 0.0F, i);
      const Values<kCount> values = decode(chunks[i]);
      sums = generate<kCount>([&](int j) { return fmaf(values[j], weight, sums[j]); });
    }
  }
  if (count <= 0) return;
  if (work.layer.residual)
    sums = plus_scaled(sums, 1.0F, work.layer.residual, token, column, count);
  visit_float(params.out.dtype(), [&]<class Out>() {
    store_chunk(params.out.row<Out>(token) + column, encode<Out>(sums), count);
  });
}

}  // namespace

void combine_routes(const CombineRoutesParams& params, cudaStream_t stream,
                    const LayerTerms& layer) {
  visit_float(params.rows.dtype(), [&]<class T>() {
    const int64_t per_token = ceil_div(params.width, int64_t{kWarp} * kPerVector<T>);
    const int64_t warps = params.tokens.size() * per_token;
    if (warps == 0) return;
    if (warps > std::numeric_limits<int>::max() - kWarp)
      throw ValueError("too many rows for a GPU");
    const bool whole = params.width % kPerVector<T> == 0 && params.rows.aligned_to(kVectorBytes);
    launch_kernel(whole ? combine<T, true> : combine<T, false>,
                  {.blocks = ceil_div(warps, kMinThreads / kWarp), .threads = kMinThreads}, stream,
                  Combine{params, layer, Divisor(per_token)});
  });
}

TILEWRIGHT_CUDA_ENTRY(combine_routes, CombineRoutesParams, combine_routes)

}  // namespace tilewright::cuda
