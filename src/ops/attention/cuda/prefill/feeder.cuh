// Sends tiles of one cache to the consumers. Each producer warp has a quarter of a tile's keys.
//
// With `kConverts`, the cache holds fp8 that the tensor cores cannot read as it lies. It is then
// fetched ahead, to a raw tile, and widened or transposed from there.
#pragma once

#include "cuda/mma.cuh"
#include "ops/attention/cuda/prefill/layout.cuh"

namespace tilewright::cuda {

template <class Layout, bool kIsValues, bool kConverts>
class Feeder {
 public:
  /// The task's first tile is number `first_item` in the ring.
  TILEWRIGHT_DEVICE Feeder(const CacheHead& head, const PrefillTask& task,
                           typename Layout::Shared& shared, unsigned first_item)
      : head_(head), task_(task), shared_(shared), warp_(warp_index()), first_item_(first_item) {
    if constexpr (kConverts) {
#pragma unroll 1
      for (int tile = 0; tile < kRawSlots; ++tile) fetch_raw(tile);
    }
  }

  TILEWRIGHT_DEVICE void deliver(int tile) {
    const unsigned item = first_item_ + tile;
    auto& target = (kIsValues ? shared_.values : shared_.keys)[item % Layout::kSlots];
    auto& ring = kIsValues ? shared_.value_ring : shared_.key_ring;
    if constexpr (kConverts) {
      shared_.raw_arrived[raw_slot(item)][warp_].wait(item / kRawSlots);
      ring.wait_for_room(item);
      convert(target, shared_.raw[raw_slot(item)]);
      fence_async_proxy();
      ring.filled(item).arrive();
      fetch_raw(tile + kRawSlots);
    } else {
      look_ahead(tile);
      ring.wait_for_room(item);
      fetch(target, ring.filled(item), tile);
    }
  }

 private:
  using Operand = typename Layout::Operand;
  using Tile = typename Layout::KeyTile;
  using RawTile = typename Layout::RawTile;
  static constexpr int kWarpKeys = Layout::kKeys / kGroupWarps;
  static constexpr int kWarpBoxes = kWarpKeys / kBoxKeys;
  static constexpr int kTilesPerLookup = kWarp / kWarpBoxes;
  /// There are two raw tiles. With fp8 operands only the values need them.
  static constexpr int kRawSlots = Layout::kFloat8 ? 2 : 1;

  TILEWRIGHT_DEVICE static int raw_slot(unsigned item) {
    return Layout::kFloat8 ? item % kRawSlots : static_cast<int>(kIsValues);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE int first_key_of(int tile) const {
    return task_.first_key + tile * Layout::kKeys + warp_ * kWarpKeys;
  }

  TILEWRIGHT_DEVICE void look_ahead(int tile) {
    if (tile % kTilesPerLookup != 0) return;
    const int lane = lane_index();
    boxes_.look_up(head_, first_key_of(tile + lane / kWarpBoxes) + lane % kWarpBoxes * kBoxKeys);
  }

  template <class Target>
  TILEWRIGHT_DEVICE void fetch(Target& target, Barrier& arrived, unsigned tile) const {
    boxes_.fetch<kWarpBoxes>(target, warp_ * kWarpKeys, arrived, head_, kIsValues,
                             tile % kTilesPerLookup * kWarpBoxes, first_key_of(tile));
  }

  TILEWRIGHT_DEVICE void fetch_raw(int tile) {
    if (tile >= task_.tiles) return;
    const int slot = raw_slot(first_item_ + tile);
    look_ahead(tile);
    fetch(shared_.raw[slot], shared_.raw_arrived[slot][warp_], tile);
  }

  TILEWRIGHT_DEVICE void convert(Tile& target, RawTile& raw) const {
    if constexpr (Layout::kFloat8) {
      transpose(target, raw);
    } else if (head_.batch.params.keys.dtype() == DType::kFloat8E4M3) {
      widen_from<Float8E4M3>(target, raw);
    } else {
      widen_from<Float8E5M2>(target, raw);
    }
  }

  template <class Stored>
  TILEWRIGHT_DEVICE void widen_from(Tile& target, RawTile& raw) const {
    struct Halves {
      uint4 first;
      uint4 second;
    };
    constexpr int kLanesPerRow = kWarp / kWarpKeys;
    const int row = warp_ * kWarpKeys + lane_index() % kWarpKeys;
    const int first = lane_index() / kWarpKeys;
    uint4 codes = raw.at(row, first);
#pragma unroll
    for (int i = 0; i < Layout::kWidth / kVectorBytes; i += kLanesPerRow) {
      const auto wide =
          bits_as<Halves>(widen<Operand>(bits_as<Chunk<Stored, kVectorBytes>>(codes)));
      // Before the stores, which the compiler will not move it across.
      codes = raw.at(row, (first + i + kLanesPerRow) % RawTile::kVectors);
      target.at(row, 2 * (first + i)) = wide.first;
      target.at(row, 2 * (first + i) + 1) = wide.second;
    }
  }

  // Within each 16, keys come out in the order that a thread's scores have, and even channels
  // before odd ones. So neither weights nor results need a shuffle.
  TILEWRIGHT_DEVICE void transpose(Tile& target, RawTile& raw) const {
    const int lane = lane_index();
    uint4 pairs[Tile::kVectors];
#pragma unroll
    for (int i = 0; i < Tile::kVectors; ++i) {
      pairs[i] = load_transposed(raw.at(warp_ * kWarpKeys + lane, i));
    }
    uint4* const first = &target.at(lane % 16, 2 * warp_ + lane / 16);
#pragma unroll
    for (int i = 0; i < Tile::kVectors; ++i) {
      const auto [a, b, c, d] = pairs[i];
      store_matrices(first[i * 16 * Tile::kVectorsPerSlab],
                     {__byte_perm(a, b, 0x6420), __byte_perm(a, b, 0x7531),
                      __byte_perm(c, d, 0x6420), __byte_perm(c, d, 0x7531)});
    }
  }

  const CacheHead& head_;
  const PrefillTask& task_;
  typename Layout::Shared& shared_;
  int warp_;
  unsigned first_item_;
  Boxes boxes_;
};

}  // namespace tilewright::cuda
