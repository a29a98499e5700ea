// Brings pages of the classic layout to a warp's tiles, without transposing them.
//
// There, a line of 128 bytes holds one vector of 8 keys, and a channel's values lie side by side.
// Keys go by TMA, 8 at a time. So do values if a page is a box or a tile; otherwise lanes copy
// them.
#pragma once

#include "ops/attention/cuda/boxes.cuh"

namespace tilewright::cuda {

/// The keys that are sure to share a page. Boxes are two such pieces.
inline constexpr int kPieceKeys = 8;

/// Whether the caches are not classic, or else have pages that `ClassicPieces` can read.
inline bool has_whole_pieces(const PagedAttentionParams& params) {
  const int64_t keys = params.keys.page_size;
  const int64_t run_bytes = keys * size_of(params.keys.dtype());
  const bool in_vectors = keys == kPieceKeys || run_bytes % kVectorBytes == 0;
  return !params.keys.is_classic() ||
         (keys % kPieceKeys == 0 && in_vectors && keys * params.widest() <= kMaxAttentionIndex &&
          describe_caches(params, Reuse::kOnce).valid);
}

/// By one thread. Both addresses and `bytes` are multiples of 16.
TILEWRIGHT_DEVICE void copy_run(void* target, const void* source, int bytes, const Barrier& arrived,
                                Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(arrived.address()), "l"(static_cast<std::uint64_t>(reuse))
      : "memory");
}

/// A tile of keys has each square of 8 keys by 8 vectors transposed if they are `classic`.
template <class Tile>
TILEWRIGHT_DEVICE uint4& key_vector_in(Tile& tile, unsigned row, unsigned vector, bool classic) {
  const unsigned line = row / 8 * 8 + (classic ? vector : row) % 8;
  return tile.slabs[vector / 8][line][(row ^ vector) % 8];
}

/// Whether a page of values is a whole tile of two boxes. Steps must then start at pages.
template <class Tile>
TILEWRIGHT_DEVICE bool fills_tile(const PagedCache& cache) {
  return Tile::kRows > kBoxKeys && cache.page_size == Tile::kRows;
}

TILEWRIGHT_DEVICE bool splits_boxes(const PagedCache& cache) {
  return (cache.page_size & kPieceKeys) != 0;
}

/// Reads a tile of values. It holds each page or box by channel and key. If pages split boxes, each
/// band of 8 channels has one piece's keys and then the other's.
template <class Stored, class Tile>
class ClassicValues {
 public:
  static constexpr int kBand = 8;
  using Quad = Chunk<Stored, 4>;

  TILEWRIGHT_DEVICE ClassicValues(const Tile& tile, const PagedCache& cache)
      : own_(reinterpret_cast<const Quad*>(&tile)), is_page_(fills_tile<Tile>(cache)) {
    const int by_piece = (fragment_pair() / 2 * kBand + fragment_row()) * 2 + fragment_pair() % 2;
    const int by_channel = fragment_row() * (is_page_ ? 8 : 4) + fragment_pair();
    own_ += splits_boxes(cache) ? by_piece : by_channel;
  }

  /// Keeps those of the four keys from `key` on that are `needed`.
  TILEWRIGHT_DEVICE static Quad mask_of(Span needed, int key) {
    constexpr unsigned kOnes = (1U << 8 * sizeof(Stored)) - 1;
    Quad mask{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int byte = i * sizeof(Stored);
      if (needed.contains(key + i)) mask.words[byte / 4] |= kOnes << byte % 4 * 8;
    }
    return mask;
  }

  /// Keys 4t to 4t + 3 of a box, in channel g of a band, as a fragment numbers lanes.
  [[nodiscard]] TILEWRIGHT_DEVICE Quad read(int box, int band, const Quad& mask) const {
    constexpr int kInBox = sizeof(Tile) / sizeof(Quad) / (Tile::kRows / kBoxKeys);
    Quad quad = own_[box * (is_page_ ? 4 : kInBox) + band * (is_page_ ? 2 * kWarp : kWarp)];
#pragma unroll
    for (int i = 0; i < Quad::kWords; ++i) quad.words[i] &= mask.words[i];
    return quad;
  }

 private:
  const Quad* own_;
  bool is_page_;
};

/// The places of 32 pieces, one in each lane. A piece that is not needed stands for the nearest
/// that is, so its keys must be hidden and its values cleared.
template <class Stored, class Tile>
class ClassicPieces {
 public:
  /// This lane's piece starts at `key`.
  TILEWRIGHT_DEVICE static Slot look_up(const CacheHead& head, int key) {
    const int nearest = min(max(key, head.needed.begin), head.needed.end - 1);
    return head.batch.slot_of(head.request, nearest & -kPieceKeys);
  }

  /// Starts copying the pieces from that of `lane` on, from `first_channel` on, and arrives for
  /// them.
  TILEWRIGHT_DEVICE static void fetch_keys(Tile& tile, Barrier& arrived, const CacheHead& head,
                                           Slot own, int lane, int first_channel) {
    Slot places[2 * kBoxes];
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) places[i] = place_of(own, lane + i);
    if (!elect_lane()) return;
    arrived.arrive_for(sizeof(Tile));
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const unsigned vector = first_channel / kPerVector<Stored> + slab * Tile::kVectorsPerSlab;
        copy_box(tile.slabs[slab][i * kPieceKeys], head.maps.keys,
                 uint4{places[i].offset * kVectorBytes, vector, head.kv_head, places[i].page},
                 arrived, head.maps.reuse);
      }
    }
  }

  /// The same, for `ClassicValues`. Channels that the cache lacks may be anything.
  TILEWRIGHT_DEVICE static void fetch_values(Tile& tile, Barrier& arrived, const CacheHead& head,
                                             Slot own, int lane, int first_channel) {
    const PagedCache& cache = head.batch.params.values;
    const bool is_page = fills_tile<Tile>(cache);
    if (cache.page_size != kBoxKeys && !is_page) {
      gather_values(tile, head, own, lane, first_channel);
      arrived.await_copies();
      return arrived.arrive();
    }
    constexpr int kWidth = kBoxBytes / sizeof(Stored) / kBoxKeys;
    const int channels = min(static_cast<int>(cache.width) - first_channel, kWidth);
    const int channel_bytes = (is_page ? Tile::kRows : kBoxKeys) * sizeof(Stored);
    Slot places[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) places[box] = place_of(own, lane + 2 * box);
    if (!elect_lane()) return;
    arrived.arrive_for(channels * Tile::kRows * sizeof(Stored));
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box > 0 && is_page) break;
      copy_run(reinterpret_cast<std::byte*>(&tile) + box * kBoxBytes,
               page_of(cache, head, places[box]) + first_channel * channel_bytes,
               channels * channel_bytes, arrived, head.maps.reuse);
    }
  }

 private:
  static constexpr int kBoxes = Tile::kRows / kBoxKeys;
  static constexpr int kBoxBytes = sizeof(Tile) / kBoxes;

  TILEWRIGHT_DEVICE static void gather_values(Tile& tile, const CacheHead& head, Slot own, int lane,
                                              int first_channel) {
    constexpr int kBand = ClassicValues<Stored, Tile>::kBand;
    constexpr int kBandVectors = kBand * kBoxKeys / kPerVector<Stored>;
    constexpr int kCopies = kBoxBytes / (kWarp * kVectorBytes);
    constexpr int kChannelsAtOnce = kWarp / kBandVectors * kBand;
    const PagedCache& cache = head.batch.params.values;
    const bool split = splits_boxes(cache);
    const int element = lane_index() % kBandVectors * kPerVector<Stored>;
    const int piece = split ? element / (kBand * kPieceKeys) : 0;
    const int channel = first_channel + lane_index() / kBandVectors * kBand +
                        (split ? element / kPieceKeys % kBand : element / kBoxKeys);
    const int count = static_cast<int>(cache.width) - channel;
    const auto stride = static_cast<unsigned>(cache.page_size);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const Slot slot = place_of(own, lane + 2 * box + piece);
      const unsigned key =
          split ? slot.offset : (slot.offset & ~(kBoxKeys - 1U)) + element % kBoxKeys;
      const auto* const source =
          reinterpret_cast<const Stored*>(page_of(cache, head, slot)) + (channel * stride + key);
      uint4* const target = reinterpret_cast<uint4*>(&tile) + box * kCopies * kWarp + lane_index();
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int later = i * kChannelsAtOnce;
        __builtin_assume(source + later * stride != nullptr);
        if (later < count) copy_vector(target[i * kWarp], source + later * stride);
      }
    }
  }

  TILEWRIGHT_DEVICE static Slot place_of(Slot own, int lane) {
    return {from_lane(own.page, lane), from_lane(own.offset, lane)};
  }

  TILEWRIGHT_DEVICE static const std::byte* page_of(const PagedCache& cache, const CacheHead& head,
                                                    Slot slot) {
    return cache.pages.at(slot.page, head.kv_head);
  }
};

}  // namespace tilewright::cuda
