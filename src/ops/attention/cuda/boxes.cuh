// Brings cache rows to shared memory. This is where the tensor-core kernels meet pages.
//
// Keys go in boxes of 16: by TMA if a box is whole and in one page, and otherwise row by row. Keys
// that are not needed become zeros, so what the cache holds there cannot leak.
#pragma once

#include "cuda/tma.cuh"
#include "ops/attention/cuda/batch.cuh"

namespace tilewright::cuda {

inline constexpr int kBoxKeys = 16;

struct CacheMaps {
  CUtensorMap keys;
  CUtensorMap values;
  bool valid;
  Reuse reuse;

  /// For before `await_inputs`.
  TILEWRIGHT_DEVICE void prefetch() const {
    if (!valid) return;
    prefetch_map(keys);
    prefetch_map(values);
  }
};

CacheMaps describe_caches(const PagedAttentionParams& params, Reuse reuse);

/// A warp starts copying `kRows` rows to those of `tile` from `first_row` on. Lane r has the
/// address of row r in `own_row`, or null for zeros.
template <int kRows, class Tile>
TILEWRIGHT_DEVICE void copy_rows(Tile& tile, int first_row, const std::byte* own_row,
                                 int row_bytes) {
  constexpr int kRowsAtOnce = kWarp / Tile::kVectors;
  const int vector = lane_index() % Tile::kVectors;
  const int byte = vector * kVectorBytes;
#pragma unroll 4
  for (int first = 0; first < kRows; first += kRowsAtOnce) {
    const int row = first + lane_index() / Tile::kVectors;
    const std::byte* const source = from_lane(own_row, row);
    copy_vector(tile.at(first_row + row, vector),
                source != nullptr && byte < row_bytes ? source + byte : nullptr);
  }
}

/// One head of one request in both caches.
struct CacheHead {
  const AttentionBatch& batch;
  const CacheMaps& maps;
  const DeviceRequest& request;
  const Span& needed;
  unsigned kv_head;
};

/// The places of 32 boxes, one in each lane, so that a warp seldom waits for the page table.
class Boxes {
 public:
  Boxes() = default;

  /// For a loader that finds and uses the places itself.
  TILEWRIGHT_DEVICE explicit Boxes(Slot place) : place_(place) {}
  [[nodiscard]] TILEWRIGHT_DEVICE Slot place() const { return place_; }

  /// This lane's box starts at `key`.
  TILEWRIGHT_DEVICE void look_up(const CacheHead& head, int key) {
    const Span keys = head.needed.within({key, key + kBoxKeys});
    place_ = {.page = head.maps.valid ? kNoPage : kByRows, .offset = 0};
    if (!head.maps.valid || keys.empty()) return;
    place_ = head.batch.slot_of(head.request, keys.begin);
    const auto page_size = static_cast<unsigned>(head.batch.params.keys.page_size);
    if (keys.size() < kBoxKeys || place_.offset + kBoxKeys > page_size) place_.page = kByRows;
  }

  /// Whether any of the boxes that hold `needed` may go row by row.
  TILEWRIGHT_DEVICE static bool any_by_rows(const CacheHead& head) {
    const auto page_size = static_cast<int>(head.batch.params.keys.page_size);
    return !head.maps.valid || (head.needed.begin | head.needed.end | page_size) % kBoxKeys != 0;
  }

  /// Starts copying `kCount` boxes, from the one of `lane` and `key` on, to `tile` from `row` on,
  /// and arrives at `barrier` for them. Rows are read from `first_byte` on.
  template <int kCount, class Tile>
  TILEWRIGHT_DEVICE void fetch(Tile& tile, int row, Barrier& barrier, const CacheHead& head,
                               bool values, int lane, int key, int first_byte = 0) const {
    Slot places[kCount];
    int by_tma = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      places[i] = {from_lane(place_.page, lane + i), from_lane(place_.offset, lane + i)};
      by_tma += places[i].page == kByRows ? 0 : 1;
    }
    if (by_tma < kCount) [[unlikely]] {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i) {
        if (from_lane(place_.page, lane + i) != kByRows) continue;
        fetch_rows(tile, row + i * kBoxKeys, head, values, key + i * kBoxKeys, first_byte);
      }
      barrier.await_copies();
      __syncwarp();
    }
    if (!elect_lane()) return;
    barrier.arrive_for(by_tma * Tile::kSlabs * kBoxKeys * kSlabBytes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (places[i].page == kByRows) continue;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const uint4 corner = {static_cast<unsigned>(first_byte + slab * kSlabBytes),
                              places[i].offset, head.kv_head, places[i].page};
        copy_box(tile.slabs[slab][row + i * kBoxKeys], values ? head.maps.values : head.maps.keys,
                 corner, barrier, head.maps.reuse);
      }
    }
  }

 private:
  static constexpr unsigned kNoPage = ~0U;  // The TMA reads it as zeros.
  static constexpr unsigned kByRows = ~1U;

  template <class Tile>
  TILEWRIGHT_DEVICE static void fetch_rows(Tile& tile, int row, const CacheHead& head, bool values,
                                           int first_key, int first_byte) {
    const PagedCache& cache = values ? head.batch.params.values : head.batch.params.keys;
    const std::byte* own = nullptr;
    if (const int key = first_key + lane_index() % kBoxKeys; head.needed.contains(key)) {
      const Slot slot = head.batch.slot_of(head.request, key);
      own = cache.row(slot.page, head.kv_head, slot.offset) + first_byte;
    }
    copy_rows<kBoxKeys>(tile, row, own, static_cast<int>(cache.row_bytes) - first_byte);
  }

  Slot place_{};
};

}  // namespace tilewright::cuda
