// Copies rows that may lie anywhere into a tile.
#pragma once

#include "ops/attention/cuda/latent/layout.cuh"

namespace tilewright::cuda {

/// A warp's rows of a tile.
inline constexpr int kWarpKeys = kLatentKeys / kGroupWarps;

/// A row of 16-bit channels, and then from the next whole vector on those of its rope.
struct JoinedRow {
  const std::byte* main = nullptr;  ///< Null for zeros.
  const std::byte* rope = nullptr;
};

/// A warp starts copying `kWarpKeys` rows to those of `tile` from `first_row` on, with zeros up to
/// `vectors`. Lane `first_lane + r` has row r.
TILEWRIGHT_DEVICE void copy_joined(LatentTile& tile, int first_row, int vectors,
                                   const JoinedRow& own, int first_lane, int width,
                                   int rope_width) {
  using Channel = std::uint16_t;
  constexpr int kCount = kPerVector<Channel>;
  constexpr int kRowLanes = kSlabBytes / kVectorBytes;
  const int rope_start = (width + kCount - 1) & -kCount;
  const auto odd_bits = reinterpret_cast<std::uintptr_t>(own.main) |
                        reinterpret_cast<std::uintptr_t>(own.rope) |
                        (width | rope_width) * sizeof(Channel);
  const bool whole = !any_lane(odd_bits % kVectorBytes != 0);
#pragma unroll 1
  for (int row = lane_index() / kRowLanes; row < kWarpKeys; row += kWarp / kRowLanes) {
    const auto* const main =
        reinterpret_cast<const Channel*>(from_lane(own.main, first_lane + row));
    const auto* const rope =
        reinterpret_cast<const Channel*>(from_lane(own.rope, first_lane + row));
    const auto for_each_vector = [&](const auto& copy) {
#pragma unroll 3
      for (int vector = lane_index() % kRowLanes; vector < vectors; vector += kRowLanes) {
        const int channel = vector * kCount;
        const bool in_main = channel < rope_start;
        const int count = in_main ? width - channel : rope_start + rope_width - channel;
        copy(tile.at(first_row + row, vector),
             in_main ? main + channel : rope + (channel - rope_start), main == nullptr ? 0 : count);
      }
    };
    if (whole) {
      for_each_vector([](uint4& target, const Channel* source, int count) {
        copy_vector(target, count > 0 ? source : nullptr);
      });
    } else {
      for_each_vector([](uint4& target, const Channel* source, int count) {
        target = bits_as<uint4>(load_chunk<kCount>(source, count));
      });
    }
  }
}

/// Arrives when those copies are done.
TILEWRIGHT_DEVICE void arrive_after_copies(Barrier& barrier) {
  barrier.await_copies();
  barrier.arrive();
}

}  // namespace tilewright::cuda
