// Brings pages of the classic layout to a warp's tiles, without transposing them.
//
// There, a line of 128 bytes holds one vector of 8 keys, and a channel's values lie side by side.
// Keys go by TMA, 8 at a time. So do values if a page is a box, and otherwise lanes copy them.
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

/// 8 channels of a box's values: by channel and key, or, if pages split boxes, by piece first.
template <class Stored>
struct ValueSquare {
  static constexpr int kChannels = 8;
  static constexpr int kVectors = kChannels * kBoxKeys / kPerVector<Stored>;
  static constexpr int kQuadsInPiece = kPieceKeys / 4;

  using Quad = Chunk<Stored, 4>;

  Quad quads[kChannels * kBoxKeys / 4];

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

  [[nodiscard]] TILEWRIGHT_DEVICE Quad masked(int index, const Quad& mask) const {
    Quad quad = quads[index];
#pragma unroll
    for (int i = 0; i < Quad::kWords; ++i) quad.words[i] &= mask.words[i];
    return quad;
  }

  TILEWRIGHT_DEVICE static bool is_split(const PagedCache& cache) {
    return (cache.page_size & kPieceKeys) != 0;
  }

  /// Where this lane finds keys 4t to 4t + 3 of channel g, as a fragment numbers lanes.
  TILEWRIGHT_DEVICE static int own_quad(const PagedCache& cache) {
    const int piece = fragment_pair() / kQuadsInPiece;
    const int by_piece =
        (piece * kChannels + fragment_row()) * kQuadsInPiece + fragment_pair() % kQuadsInPiece;
    return is_split(cache) ? by_piece : lane_index();
  }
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

  /// The same. The tile becomes each box's squares. Channels that the cache lacks may be anything.
  TILEWRIGHT_DEVICE static void fetch_values(Tile& tile, Barrier& arrived, const CacheHead& head,
                                             Slot own, int lane, int first_channel) {
    const PagedCache& cache = head.batch.params.values;
    if (cache.page_size != kBoxKeys) {
      gather_values(tile, head, own, lane, first_channel);
      arrived.await_copies();
      return arrived.arrive();
    }
    constexpr int kChannelBytes = kBoxKeys * sizeof(Stored);
    const int bytes =
        min((static_cast<int>(cache.width) - first_channel) * kChannelBytes, kBoxBytes);
    Slot places[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) places[box] = place_of(own, lane + 2 * box);
    if (!elect_lane()) return;
    arrived.arrive_for(kBoxes * bytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      copy_run(reinterpret_cast<std::byte*>(&tile) + box * kBoxBytes,
               page_of(cache, head, places[box]) + first_channel * kChannelBytes, bytes, arrived,
               head.maps.reuse);
    }
  }

 private:
  static constexpr int kBoxes = Tile::kRows / kBoxKeys;
  static constexpr int kBoxBytes = sizeof(Tile) / kBoxes;

  TILEWRIGHT_DEVICE static void gather_values(Tile& tile, const CacheHead& head, Slot own, int lane,
                                              int first_channel) {
    using Square = ValueSquare<Stored>;
    constexpr int kCopies = kBoxBytes / (kWarp * kVectorBytes);
    constexpr int kChannelsAtOnce = kWarp / Square::kVectors * Square::kChannels;
    const PagedCache& cache = head.batch.params.values;
    const bool split = Square::is_split(cache);
    const int element = lane_index() % Square::kVectors * kPerVector<Stored>;
    const int piece = split ? element / (Square::kChannels * kPieceKeys) : 0;
    const int channel = first_channel + lane_index() / Square::kVectors * Square::kChannels +
                        (split ? element / kPieceKeys % Square::kChannels : element / kBoxKeys);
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
