// Encodes NVFP4 blocks from f32 scratch.
#pragma once

#include "cpu/simd/simd.h"
#include "formats/nvfp4.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Writes the codes of 16 `values` times `factor`, and returns their scale. NaN makes that NaN.
TILEWRIGHT_INLINE Float8E4M3 encode_nvfp4_block(std::byte* codes, const float* values, float factor,
                                                float global_scale) {
  const Pair block = each([&](F32 half) { return half * factor; },
                          load_pair<Order::kEvenOdd>(values, Tail{kNvfp4Block}));
  const F32 sum = abs(block.first) + abs(block.second);
  const bool has_nan = std::popcount(lanes_equal(sum, sum)) < kLanes;
  const float largest = has_nan ? std::numeric_limits<float>::quiet_NaN()
                                : max_of(max(abs(block.first), abs(block.second)));
  const int scale = encode_float8<Float8E4M3, int>(global_scale * largest / Float4E2M1::kLargest);
  const float gain = scale == 0 ? 0.0F : global_scale / decode_float8<Float8E4M3>(scale);
  const I32 pairs = encode_float4<I32>(block.first * gain) | encode_float4<I32>(block.second * gain)
                                                                 << 4;
  store_bytes(codes, scale == 0 ? I32{} : pairs, Tail{kNvfp4Block / 2});
  return {static_cast<std::uint8_t>(scale)};
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
