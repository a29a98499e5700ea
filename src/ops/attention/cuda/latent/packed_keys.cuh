// Widens tokens of packed pages into a tile of bf16 keys.
#pragma once

#include "formats/latent.h"
#include "ops/attention/cuda/latent/rows.cuh"

namespace tilewright::cuda {

/// A warp's 16 tokens on their way, in registers. Four lanes share each of 8 tokens, twice.
class PackedRows {
 public:
  /// Lane `first_lane + r` has token r, whose `values` are null if it is skipped.
  TILEWRIGHT_DEVICE PackedRows(const LatentToken& own, int first_lane) {
    const bool aligned =
        !any_lane(reinterpret_cast<std::uintptr_t>(own.values) % kVectorBytes != 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int lane = first_lane + 8 * pass + fragment_row();
      const auto* const data = reinterpret_cast<const std::uint8_t*>(from_lane(own.values, lane));
      const std::uint8_t* const scales = from_lane(own.scales, lane);
      if (data == nullptr) continue;
      const std::uint8_t* const first = data + fragment_pair() * kVectorBytes;
      if (aligned) {
        scales_[pass] = load_chunk<LatentToken::kScaleBytes>(scales);
#pragma unroll
        for (int i = 0; i < kSteps; ++i)
          bytes_[pass][i] = load_chunk<kVectorBytes>(first + i * LatentToken::kTile);
      } else {
        scales_[pass] = bits_as<Scales>(
            load_unaligned(scales, LatentToken::kTiles).words[0] |
            std::uint64_t{load_unaligned(scales + 4, LatentToken::kTiles - 4).words[0]} << 32);
#pragma unroll
        for (int i = 0; i < kSteps; ++i)
          bytes_[pass][i] = load_unaligned(first + i * LatentToken::kTile, kVectorBytes);
      }
    }
  }

  /// Fills one half of the warp's rows of a tile.
  template <int kHalf>
  TILEWRIGHT_DEVICE void store(LatentTile::Half& target, int first_row) const {
    constexpr int kSlabs = LatentTile::Half::kSlabs;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first_row + 8 * pass + fragment_row();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int tile = kHalf * kSlabs + slab;
        const bool is_rope = tile == LatentToken::kTiles;
        const float scale =
            decode_e8m0(static_cast<int>(scales_[pass].words[tile / 4] >> tile % 4 * 8 & 255));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int vector = is_rope ? 4 * i + fragment_pair() : 2 * fragment_pair() + i;
          target.at(row, 8 * slab + vector) = is_rope ? bits_as<uint4>(bytes_[pass][tile + i])
                                                      : widened(bytes_[pass][tile], i, scale);
        }
      }
    }
  }

 private:
  static constexpr int kPasses = kWarpKeys / 8;
  static constexpr int kSteps = LatentToken::kDataBytes / LatentToken::kTile;
  using Bytes = Chunk<std::uint8_t, kVectorBytes>;
  using Scales = Chunk<std::uint8_t, LatentToken::kScaleBytes>;

  /// Out of line, since pages are seldom so.
  __device__ __noinline__ static Bytes load_unaligned(const std::uint8_t* source, int count) {
    return load_chunk<kVectorBytes>(source, count);
  }

  /// The scale is a power of two, so this is exact.
  TILEWRIGHT_DEVICE static uint4 widened(const Bytes& codes, int half, float scale) {
    const auto both = bits_as<__nv_bfloat162>(__byte_perm(__float_as_uint(scale), 0, 0x3232));
    auto values =
        widen<BFloat16>(Chunk<Float8E4M3, 8>{codes.words[2 * half], codes.words[2 * half + 1]});
#pragma unroll
    for (unsigned& pair : values.words)
      pair = bits_as<unsigned>(__hmul2(bits_as<__nv_bfloat162>(pair), both));
    return bits_as<uint4>(values);
  }

  Bytes bytes_[kPasses][kSteps] = {};
  Scales scales_[kPasses] = {};
};

}  // namespace tilewright::cuda
