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

/// What a lane copies of a row: one vector of each slab, from channel `first` on.
struct RowShare {
  using Channel = std::uint16_t;
  static constexpr int kCount = kPerVector<Channel>;
  static constexpr int kSlabChannels = kSlabBytes / sizeof(Channel);

  JoinedRow row;
  uint4* target;
  int first;
  int width;
  int rope_width;

  /// For aligned rows that fill the halves, and perhaps the rest.
  TILEWRIGHT_DEVICE void copy_usual() const {
    const int bytes = row.main == nullptr ? 0 : kVectorBytes;
#pragma unroll
    for (int channel = 0; channel < kLatentValues; channel += kSlabChannels) {
      copy_or_clear(place_of(channel), row.main + (first + channel) * sizeof(Channel), bytes);
    }
    if (width + rope_width > kLatentValues)
      copy_or_clear(place_of(kLatentValues), source_of(kLatentValues + first), bytes);
  }

  TILEWRIGHT_DEVICE void copy_any(int channels) const {
#pragma unroll 1
    for (int channel = first; channel < channels; channel += kSlabChannels) {
      const int end = channel < rope_start() ? width : rope_start() + rope_width;
      const int count = row.main == nullptr ? 0 : end - channel;
      if (is_whole<kCount>(source_of(channel), count)) {
        copy_vector(place_of(channel), source_of(channel));
      } else {
        place_of(channel) = bits_as<uint4>(load_chunk<kCount>(source_of(channel), count));
      }
    }
  }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE int rope_start() const { return (width + kCount - 1) & -kCount; }
  [[nodiscard]] TILEWRIGHT_DEVICE const Channel* source_of(int channel) const {
    return channel < rope_start()
               ? reinterpret_cast<const Channel*>(row.main) + channel
               : reinterpret_cast<const Channel*>(row.rope) + (channel - rope_start());
  }
  [[nodiscard]] TILEWRIGHT_DEVICE uint4& place_of(int channel) const {
    return target[channel / kSlabChannels * kLatentKeys * LatentTile::Half::kVectorsPerSlab];
  }
};

/// A warp starts copying `kWarpKeys` rows to those of `tile` from `first_row` on, with zeros up to
/// `channels`. Lane `first_lane + r` has row r.
TILEWRIGHT_DEVICE void copy_joined(LatentTile& tile, int first_row, int channels,
                                   const JoinedRow& own, int first_lane, int width,
                                   int rope_width) {
  constexpr int kRowLanes = LatentTile::Half::kVectorsPerSlab;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(own.main) | reinterpret_cast<std::uintptr_t>(own.rope);
  const bool is_usual = width >= kLatentValues &&
                        (width | rope_width) % RowShare::kSlabChannels == 0 &&
                        !any_lane(addresses % kVectorBytes != 0);
  const int vector = lane_index() % kRowLanes;
#pragma unroll 1
  for (int row = lane_index() / kRowLanes; row < kWarpKeys; row += kWarp / kRowLanes) {
    const RowShare share = {
        {from_lane(own.main, first_lane + row), from_lane(own.rope, first_lane + row)},
        &tile.at(first_row + row, vector),
        vector * RowShare::kCount,
        width,
        rope_width};
    is_usual ? share.copy_usual() : share.copy_any(channels);
  }
}

/// Arrives when those copies are done.
TILEWRIGHT_DEVICE void arrive_after_copies(Barrier& barrier) {
  barrier.await_copies();
  barrier.arrive();
}

}  // namespace tilewright::cuda
