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

TILEWRIGHT_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A warp starts copying `kWarpKeys` rows to those of `tile` from `first_row` on, with zeros up to
/// `channels`. Lane `first_lane + r` has row r.
TILEWRIGHT_DEVICE void copy_joined(LatentTile& tile, int first_row, int channels,
                                   const JoinedRow& own, int first_lane, int width,
                                   int rope_width) {
  using Channel = std::uint16_t;
  constexpr int kCount = kPerVector<Channel>;
  constexpr int kRowLanes = kSlabBytes / kVectorBytes;
  constexpr int kSlabChannels = kRowLanes * kCount;
  constexpr int kSlabVectors = kLatentKeys * kRowLanes;
  const int rope_start = (width + kCount - 1) & -kCount;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(own.main) | reinterpret_cast<std::uintptr_t>(own.rope);
  const int end = rope_start + rope_width;
  const bool is_usual = width >= kLatentValues &&
                        (end == kLatentValues || end == kLatentChannels) &&
                        width % kSlabChannels == 0 && !any_lane(addresses % kVectorBytes != 0);
  const int first = lane_index() % kRowLanes * kCount;
#pragma unroll 1
  for (int row = lane_index() / kRowLanes; row < kWarpKeys; row += kWarp / kRowLanes) {
    const auto* const main =
        reinterpret_cast<const Channel*>(from_lane(own.main, first_lane + row));
    const auto* const rope =
        reinterpret_cast<const Channel*>(from_lane(own.rope, first_lane + row));
    const auto source_at = [&](int channel) {
      return channel < rope_start ? main + channel : rope + (channel - rope_start);
    };
    uint4* const target = &tile.at(first_row + row, first / kCount);
    if (is_usual) {
      const int bytes = main == nullptr ? 0 : kVectorBytes;
#pragma unroll
      for (int channel = 0; channel < kLatentValues; channel += kSlabChannels) {
        copy_or_clear(target[channel / kSlabChannels * kSlabVectors], main + first + channel,
                      bytes);
      }
      if (end > kLatentValues)
        copy_or_clear(target[kLatentValues / kSlabChannels * kSlabVectors],
                      source_at(kLatentValues + first), bytes);
      continue;
    }
#pragma unroll 1
    for (int channel = first; channel < channels; channel += kSlabChannels) {
      const int count = main == nullptr ? 0 : (channel < rope_start ? width : end) - channel;
      uint4& vector = target[channel / kSlabChannels * kSlabVectors];
      if (is_whole<kCount>(source_at(channel), count)) {
        copy_vector(vector, source_at(channel));
      } else {
        vector = bits_as<uint4>(load_chunk<kCount>(source_at(channel), count));
      }
    }
  }
}

/// Arrives when those copies are done.
TILEWRIGHT_DEVICE void arrive_after_copies(Barrier& barrier) {
  barrier.await_copies();
  barrier.arrive();
}

}  // namespace tilewright::cuda
