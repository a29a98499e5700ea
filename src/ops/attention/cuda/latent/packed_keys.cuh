// Widens tokens of packed pages into a tile of bf16 keys.
#pragma once

#include "formats/latent.h"
#include "ops/attention/cuda/latent/rows.cuh"

namespace tilewright::cuda {

/// The scale is a power of two, so this is exact.
TILEWRIGHT_DEVICE uint4 widened(const Chunk<Float8E4M3, 8>& codes, unsigned scale_code) {
  const float scale = decode_e8m0(static_cast<int>(scale_code));
  const auto both = bits_as<__nv_bfloat162>(__byte_perm(__float_as_uint(scale), 0, 0x3232));
  auto values = widen<BFloat16>(codes);
#pragma unroll
  for (unsigned& pair : values.words)
    pair = bits_as<unsigned>(__hmul2(bits_as<__nv_bfloat162>(pair), both));
  return bits_as<uint4>(values);
}

/// A warp's 16 tokens on their way, in registers. Four lanes share each of 8 tokens, twice.
class PackedRows {
 public:
  /// Lane `first_lane + r` has token r, which is aligned, or null if it is skipped.
  TILEWRIGHT_DEVICE PackedRows(const LatentToken& own, int first_lane) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int lane = first_lane + 8 * pass + fragment_row();
      const auto* const data = reinterpret_cast<const uint4*>(from_lane(own.values, lane));
      const auto* const scales = reinterpret_cast<const uint2*>(from_lane(own.scales, lane));
      data_[pass] = data == nullptr ? nullptr : data + fragment_pair();
      if (data == nullptr) continue;
      scales_[pass] = __ldg(scales);
#pragma unroll
      for (int tile = 0; tile < LatentToken::kTiles; ++tile)
        codes_[pass][tile] = __ldg(data_[pass] + 4 * tile);
    }
  }

  /// Fills one half of the warp's rows of a tile. The second has the rope, which is only started.
  template <int kHalf>
  TILEWRIGHT_DEVICE void store(LatentTile::Half& target, int first_row) const {
    constexpr int kSlabs = LatentTile::Half::kSlabs;
    const int row = first_row + fragment_row();
#pragma unroll
    for (int pass = 0; pass < kPasses && kHalf == 1; ++pass) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_or_clear(target.at(row + 8 * pass, 8 * (kSlabs - 1) + 4 * i + fragment_pair()),
                      data_[pass] + 4 * (LatentToken::kTiles + i),
                      data_[pass] == nullptr ? 0 : kVectorBytes);
      }
    }
    // Neither a slab nor eight rows change the swizzle.
    uint4* const places[] = {&target.at(row, 2 * fragment_pair()),
                             &target.at(row, 2 * fragment_pair() + 1)};
#pragma unroll
    for (int tile = kHalf * kSlabs; tile < std::min((kHalf + 1) * kSlabs, +LatentToken::kTiles);
         ++tile) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const unsigned scale = (tile < 4 ? scales_[pass].x : scales_[pass].y) >> tile % 4 * 8 & 255;
        const uint4& codes = codes_[pass][tile];
        const int offset =
            (tile % kSlabs * kLatentKeys + 8 * pass) * LatentTile::Half::kVectorsPerSlab;
        places[0][offset] = widened({codes.x, codes.y}, scale);
        places[1][offset] = widened({codes.z, codes.w}, scale);
      }
    }
  }

 private:
  static constexpr int kPasses = kWarpKeys / 8;

  const uint4* data_[kPasses];
  uint4 codes_[kPasses][LatentToken::kTiles] = {};
  uint2 scales_[kPasses] = {};
};

/// The same for tokens at any address, a row at a time.
TILEWRIGHT_DEVICE void store_unaligned(LatentTile& target, int first_row, const LatentToken& own,
                                       int first_lane) {
  constexpr int kCount = kPerVector<BFloat16>;
#pragma unroll 1
  for (int index = lane_index(); index < kWarpKeys * LatentToken::kWidth / kCount; index += kWarp) {
    const int row = index / (LatentToken::kWidth / kCount);
    const int channel = index * kCount % LatentToken::kWidth;
    const Float8E4M3* const values = from_lane(own.values, first_lane + row);
    const std::uint8_t* const scales = from_lane(own.scales, first_lane + row);
    uint4 vector{};
    if (values != nullptr && channel < LatentToken::kValues) {
      vector = widened(load_chunk<kCount>(values + channel, kCount),
                       scales[channel / LatentToken::kTile]);
    } else if (values != nullptr) {
      vector = bits_as<uint4>(
          load_chunk<kVectorBytes>(values + 2 * channel - LatentToken::kValues, kVectorBytes));
    }
    target.at(first_row + row, channel / kCount) = vector;
  }
}

}  // namespace tilewright::cuda
