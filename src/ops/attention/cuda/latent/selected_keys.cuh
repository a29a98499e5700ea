// Keys that a list of indices selects. Each token is a request, whose keys are numbered in the
// order of its indices, with those of a second cache from the next whole tile on.
#pragma once

#include "ops/attention/cuda/latent/line.cuh"
#include "ops/attention/cuda/latent/packed_keys.cuh"
#include "ops/attention/sparse_params.h"

namespace tilewright::cuda {

struct SparseCall : LatentCall {
  SparseAttentionParams sparse;
  Divisor page_sizes[2];
  Divisor block_size;
  Divisor token_length;
  Guard in_cache{"sparse_attention: `indices` must lead to slots of the cache"};
};

/// Each loading warp has one, and brings 16 keys of every tile.
template <bool kPacked>
class SelectedKeys {
 public:
  using Call = SparseCall;
  static constexpr bool kSkipsKeys = true;

  TILEWRIGHT_DEVICE SelectedKeys(const Call& call, LatentShared& shared, int warp)
      : call_(call), sparse_(call.sparse), shared_(shared), first_row_(warp * kWarpKeys) {}

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned total() const {
    return sparse_.attention.token_count * call_.token_length.value();
  }

  TILEWRIGHT_DEVICE LinePlace seek(unsigned position) {
    const int token = position / call_.token_length;
    scope_ = sparse_.scope_of(token);
    first_count_ = static_cast<int>(sparse_.first.key_count(token, scope_.limit));
    const auto extra_count = static_cast<int>(sparse_.extra.key_count(token, scope_.limit));
    const int keys = extra_count > 0 ? extra_start() + extra_count : first_count_;
    return {{{{token, token + 1}, keys, kMaxAttentionIndex, kMaxAttentionIndex},
             call_.batch.group.value(),
             0,
             0},
            static_cast<unsigned>(token * call_.token_length.value()),
            call_.same_length};
  }

  /// For a task of the request that `seek` last found.
  TILEWRIGHT_DEVICE void load(const LatentTask& task) {
    Slots slots;
    look_up(task, 0, slots);
    Place later = take(task, 0, slots);
    Place own;
#pragma unroll 1
    for (int tile = 0; tile < task.tiles; ++tile, ++tiles_) {
      const int first_lane = tile % 2 * kWarpKeys;
      if (tile % 2 == 0) own = later;
      const auto look_ahead = [&] {
        if (tile % 2 != 0 || tile + 2 >= task.tiles) return;
        if ((tile + 2) % (2 * kRounds) == 0) look_up(task, tile + 2, slots);
        later = take(task, tile + 2, slots);
      };
      const unsigned skipped = __ballot_sync(kAllLanes, own.exists ? 0 : 1) >> first_lane;
      const auto begin_tile = [&] {
        shared_.key_rings[0].wait_for_room(item_);
        shared_.skipped[tiles_ % 2][first_row_ / kWarpKeys] = static_cast<std::uint16_t>(skipped);
      };
      if constexpr (kPacked) {
        const PackedRows rows(packed_token(own), first_lane);
        look_ahead();
        begin_tile();
        store_packed(rows);
      } else {
        begin_tile();
        copy_keys(own, first_lane);
        if (call_.values_apart) copy_values(own, first_lane);
        look_ahead();
      }
    }
  }

 private:
  static constexpr int kRounds = 4;
  using Slots = int[kRounds];

  struct Place {
    bool exists = false;
    bool is_extra = false;
    int page = 0;
    int offset = 0;
  };

  [[nodiscard]] TILEWRIGHT_DEVICE int extra_start() const {
    return (first_count_ + kLatentKeys - 1) & -kLatentKeys;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE const Selection& selection(bool is_extra) const {
    return is_extra ? sparse_.extra : sparse_.first;
  }

  /// This lane's key, in the two tiles from `tile` on.
  [[nodiscard]] TILEWRIGHT_DEVICE int key_in(const LatentTask& task, int tile) const {
    return task.first_key() + (tile + lane_index() / kWarpKeys) * kLatentKeys + first_row_ +
           lane_index() % kWarpKeys;
  }

  /// For `kRounds` pairs of tiles from `tile` on, so that the warp seldom waits for indices.
  TILEWRIGHT_DEVICE void look_up(const LatentTask& task, int tile, Slots& slots) const {
    const int token = task.request.tokens.begin;
    const auto in_list = [&](int round) {
      const int key = key_in(task, tile + 2 * round);
      const bool is_extra = key >= extra_start();
      const bool exists = key < task.keys.end && (is_extra || key < first_count_);
      return std::pair(is_extra, exists ? key - (is_extra ? extra_start() : 0) : -1);
    };
    // Reading the indices together brings them to L1, for the loop that cannot overlap its reads.
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto [is_extra, key] = in_list(round);
      const Integers indices = selection(is_extra).indices.row(token);
      slots[round] = key < 0 ? -1 : indices.narrowed(is_extra ? key : key / call_.block_size);
    }
    pin(slots);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const auto [is_extra, key] = in_list(round);
      const Selection& from = selection(is_extra);
      const int64_t slot = key < 0 ? -1 : sparse_.slot_of(scope_, from.position_of(token, key));
      shift(slots,
            call_.in_cache.holds(slot < from.slot_count(), slot) ? static_cast<int>(slot) : -1);
    }
  }

  /// Returns the first, and adds `last`. Registers have no addresses.
  TILEWRIGHT_DEVICE static int shift(Slots& slots, int last) {
    const int first = slots[0];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) slots[i] = i + 1 < kRounds ? slots[i + 1] : last;
    return first;
  }

  /// The next of `slots`, which is for `tile`. Its key starts on its way to L2.
  TILEWRIGHT_DEVICE Place take(const LatentTask& task, int tile, Slots& slots) const {
    const int slot = shift(slots, -1);
    if (slot < 0) return {};
    const bool is_extra = key_in(task, tile) >= extra_start();
    const Divisor& page_size = call_.page_sizes[is_extra ? 1 : 0];
    const Place place = {true, is_extra, slot / page_size, slot % page_size};
    const PagedCache& cache = selection(is_extra).cache;
    const std::byte* const row = row_in(cache, place);
    if constexpr (kPacked) prefetch(packed_token(place).scales);
#pragma unroll 1
    for (int byte = 0; byte < cache.row_bytes; byte += kSlabBytes) prefetch(row + byte);
    return place;
  }

  TILEWRIGHT_DEVICE static void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

  [[nodiscard]] TILEWRIGHT_DEVICE LatentToken packed_token(const Place& place) const {
    return place.exists ? selection(place.is_extra).packed_token(place.page, place.offset)
                        : LatentToken{};
  }
  TILEWRIGHT_DEVICE static const std::byte* row_in(const PagedCache& cache, const Place& place) {
    return place.exists ? cache.row(place.page, 0, place.offset) : nullptr;
  }

  TILEWRIGHT_DEVICE void store_packed(const PackedRows& rows) {
    LatentTile& target = shared_.keys[item_ % 2];
    rows.store<0>(target.halves[0], first_row_);
    shared_.key_rings[0].filled(item_).arrive();
    shared_.key_rings[1].wait_for_room(item_);
    rows.store<1>(target.halves[1], first_row_);
    shared_.key_rings[1].filled(item_++).arrive();
  }

  TILEWRIGHT_DEVICE void copy_keys(const Place& own, int first_lane) {
    Ring<2>& rest = shared_.key_rings[LatentTile::kRest];
    shared_.key_rings[1].wait_for_room(item_);
    // With values apart, all keys take the same slot, which is free once the first half is.
    if (call_.has_rest) rest.wait_for_room(tiles_);
    const PagedCache& cache = selection(own.is_extra).cache;
    copy_joined(shared_.keys[item_ % 2], first_row_,
                call_.has_rest ? kLatentChannels : kLatentValues,
                {row_in(cache, own), row_in(sparse_.rope, own)}, first_lane,
                static_cast<int>(cache.width), call_.rope_width);
    if (call_.has_rest) arrive_after_copies(rest.filled(tiles_));
    end_item();
  }

  TILEWRIGHT_DEVICE void copy_values(const Place& own, int first_lane) {
    const PagedCache& cache = sparse_.attention.values;
    shared_.key_rings[0].wait_for_room(item_);
    shared_.key_rings[1].wait_for_room(item_);
    copy_joined(shared_.keys[item_ % 2], first_row_, kLatentValues, {row_in(cache, own)},
                first_lane, static_cast<int>(cache.width), 0);
    end_item();
  }

  TILEWRIGHT_DEVICE void end_item() {
    arrive_after_copies(shared_.key_rings[0].filled(item_));
    arrive_after_copies(shared_.key_rings[1].filled(item_++));
  }

  const Call& call_;
  const SparseAttentionParams& sparse_;
  LatentShared& shared_;
  int first_row_;
  TokenScope scope_{};
  int first_count_ = 0;
  unsigned tiles_ = 0;
  unsigned item_ = 0;  // Of the halves' rings, which values apart pass through too.
};

}  // namespace tilewright::cuda
