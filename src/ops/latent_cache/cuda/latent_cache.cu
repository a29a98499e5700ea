// A warp takes a token, and each lane 16 channels: four lanes to a tile, and four for the rope.
#include "cuda/chunk.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "cuda/warp.cuh"
#include "ops/latent_cache/params.h"

namespace tilewright::cuda {
namespace {

constexpr int kCount = LatentToken::kWidth / kWarp;
constexpr int kRopeBytes = kCount * sizeof(BFloat16);
constexpr int kLanesPerTile = LatentToken::kTile / kCount;

/// One lane's part of a quantised token. It has `rope`, or else the other two.
struct Share {
  Chunk<std::byte, kRopeBytes> rope;
  Chunk<Float8E4M3, kCount> values;
  int scale;
};

TILEWRIGHT_DEVICE std::byte* rope_of(const LatentToken& token, int channel) {
  return token.rope + (channel - LatentToken::kValues) * sizeof(BFloat16);
}

TILEWRIGHT_DEVICE Share read(const Rows& key, int64_t index, int channel) {
  const auto chunk = load_chunk<kCount>(key.row<BFloat16>(index) + channel, kCount);
  const auto values = decode(chunk);
  float largest = 0;
  for (const float value : values.values) largest = fmaxf(largest, fabsf(value));
  const int scale = LatentToken::scale_for(max_over(largest, kLanesPerTile));
  const float inverse = LatentToken::inverse_of(scale);
  return {bits_as<Chunk<std::byte, kRopeBytes>>(chunk),
          encode<Float8E4M3>(generate<kCount>([&](int i) { return values[i] * inverse; })), scale};
}

TILEWRIGHT_DEVICE Share read(const LatentPlanes& planes, int64_t index, int channel) {
  const LatentToken token = planes.token(index);
  if (channel >= LatentToken::kValues) {
    return {.rope = load_chunk<kRopeBytes>(rope_of(token, channel), kRopeBytes)};
  }
  return {.values = load_chunk<kCount>(token.values + channel, kCount),
          .scale = token.scales[channel / LatentToken::kTile]};
}

template <class Target, class Source>
struct MoveToken {
  Target target;
  Source source;
  Guard in_cache;

  TILEWRIGHT_DEVICE void operator()(int64_t index, int64_t lane) const {
    const int channel = static_cast<int>(lane) * kCount;
    const LatentToken place = target.token(index);
    const Share share = read(source, index, channel);
    if constexpr (std::is_same_v<Target, LatentPages>) {
      if (place.values == nullptr) {
        in_cache.holds(target.slots[index] < 0, target.slots[index]);
        return;
      }
    }
    if (channel >= LatentToken::kValues) {
      return store_chunk(rope_of(place, channel), share.rope, kRopeBytes);
    }
    store_chunk(place.values + channel, share.values, kCount);
    if (lane % kLanesPerTile == 0) place.scales[lane / kLanesPerTile] = share.scale;
  }
};

template <class Target, class Source>
void move(int64_t tokens, const Target& target, const Source& source, const char* rule,
          cudaStream_t stream) {
  for_each_piece(tokens, kWarp, stream, MoveToken<Target, Source>{target, source, Guard(rule)});
}

void quantize(const QuantizeLatentParams& params, cudaStream_t stream) {
  move(params.key.count(), params.target, params.key, nullptr, stream);
}

void store(const StoreLatentParams& params, cudaStream_t stream) {
  move(params.target.slots.count(), params.target, params.source,
       "store_latent: `slots` must be below the cache's size", stream);
}

void write(const WriteLatentCacheParams& params, cudaStream_t stream) {
  move(params.key.count(), params.target, params.key,
       "write_latent_cache: `slots` must be below the cache's size", stream);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(quantize_latent, QuantizeLatentParams, quantize)
TILEWRIGHT_CUDA_ENTRY(store_latent, StoreLatentParams, store)
TILEWRIGHT_CUDA_ENTRY(write_latent_cache, WriteLatentCacheParams, write)

}  // namespace tilewright::cuda
