#include "cpu/dispatch.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
#include "ops/latent_cache/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kTokensPerWorker = 32;

[[gnu::flatten]] void quantize(const LatentToken& target, const BFloat16* key) {
  constexpr int kVectors = LatentToken::kTile / kLanes;
  for (int tile = 0; tile < LatentToken::kTiles; ++tile) {
    const int first = tile * LatentToken::kTile;
    F32 values[kVectors];
    F32 largest{};
    TILEWRIGHT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      values[i] = load(key + first + i * kLanes);
      largest = max(abs(values[i]), largest);
    }
    const int scale = LatentToken::scale_for(max_of(largest));
    target.scales[tile] = scale;
    TILEWRIGHT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      store(target.values + first + i * kLanes, values[i] * LatentToken::inverse_of(scale));
    }
  }
  std::memcpy(target.rope, key + LatentToken::kValues, LatentToken::kRopeBytes);
}

// Calls `write(place, index)` for each of `count` tokens that has a place in `target`.
template <class Target, class Write>
void for_each_token(const Target& target, int64_t count, const Write& write) {
  parallel_ranges(count, workers_for(count, kTokensPerWorker), [&](Range tokens, int /*worker*/) {
    for (int64_t index = tokens.begin; index < tokens.end; ++index) {
      if (const LatentToken place = target.token(index); place.values != nullptr) {
        write(place, index);
      }
    }
  });
}

template <class Params>
void quantize_all(const Params& params) {
  for_each_token(params.target, params.key.count(), [&](const LatentToken& place, int64_t index) {
    quantize(place, params.key.template row<BFloat16>(index));
  });
}

}  // namespace

template <>
void run(const QuantizeLatentParams& params) {
  quantize_all(params);
}

template <>
void run(const WriteLatentCacheParams& params) {
  quantize_all(params);
}

template <>
void run(const StoreLatentParams& params) {
  for_each_token(params.target, params.target.slots.count(),
                 [&](const LatentToken& place, int64_t index) {
                   const LatentToken source = params.source.token(index);
                   std::copy_n(source.values, LatentToken::kValues, place.values);
                   std::copy_n(source.rope, LatentToken::kRopeBytes, place.rope);
                   std::copy_n(source.scales, LatentToken::kTiles, place.scales);
                 });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
