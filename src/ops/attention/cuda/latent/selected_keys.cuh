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
  bool has_aligned_pages;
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

  /// For a task of the request that `seek` last found, while the one before it ends.
  TILEWRIGHT_DEVICE void prepare(const LatentTask& task) {
    look_up(task, 0, slots_);
    prefetch(place_of(task, 0, slots_[0]));
  }

  TILEWRIGHT_DEVICE void load(const LatentTask& task) {
#pragma unroll 1
    for (int tile = 0; tile < task.tiles; ++tile, ++tiles_) {
      const int first_lane = tile % 2 * kWarpKeys;
      const Place own = place_of(task, tile & -2, slots_[0]);
      const unsigned skipped = __ballot_sync(kAllLanes, own.exists ? 0 : 1) >> first_lane;
      const auto begin_tile = [&] {
        shared_.key_rings[0].wait_for_room(item_);
        shared_.skipped[tiles_ % 2][first_row_ / kWarpKeys] = static_cast<std::uint16_t>(skipped);
      };
      // While this tile's keys arrive, those of the next two start on their way to L2.
      const auto look_ahead = [&] {
        if (tile % 2 == 0) prefetch(place_of(task, tile + 2, slots_[1]));
      };
      if constexpr (kPacked) {
        load_packed(own, first_lane, begin_tile, look_ahead);
      } else {
        begin_tile();
        copy_keys(own, first_lane);
        if (call_.values_apart) copy_values(own, first_lane);
        look_ahead();
      }
      if (tile % 2 == 0) continue;
      shift(slots_, -1);
      if ((tile + 1) % (2 * (kRounds - 1)) == 0 && tile + 1 < task.tiles)
        look_up(task, tile + 1, slots_);
    }
  }

 private:
  /// The lanes look up two tiles in a round, and several rounds at a time.
  static constexpr int kRounds = 5;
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

  /// Whether that key is of the second cache, and its number in that cache's list, or -1.
  [[nodiscard]] TILEWRIGHT_DEVICE std::pair<bool, int> in_list(const LatentTask& task,
                                                               int tile) const {
    const int key = key_in(task, tile);
    const bool is_extra = key >= extra_start();
    if (key >= task.keys.end || (!is_extra && key >= first_count_)) return {is_extra, -1};
    return {is_extra, is_extra ? key - extra_start() : key};
  }

  /// For `kRounds` pairs of tiles from `tile` on, so that the warp seldom waits for indices.
  TILEWRIGHT_DEVICE void look_up(const LatentTask& task, int tile, Slots& slots) const {
    const int token = task.request.tokens.begin;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto [is_extra, key] = in_list(task, tile + 2 * round);
      const Integers indices = selection(is_extra).indices.row(token);
      slots[round] = key < 0 ? -1 : indices.narrowed(is_extra ? key : key / call_.block_size);
    }
    bool are_slots = sparse_.request_count == 0 && call_.block_size.value() == 1;
#pragma unroll
    for (const int index : slots) are_slots &= index < std::numeric_limits<int>::max();
    if (!any_lane(!are_slots)) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int64_t limit = selection(in_list(task, tile + 2 * round).first).slot_count();
        if (!call_.in_cache.holds(slots[round] < limit, slots[round])) slots[round] = -1;
      }
      return;
    }
    // Those reads were in flight together, and have brought the indices to L1 for these.
    pin(slots);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const auto [is_extra, key] = in_list(task, tile + 2 * round);
      const Selection& from = selection(is_extra);
      const int64_t slot = key < 0 ? -1 : sparse_.slot_of(scope_, from.position_of(token, key));
      shift(slots,
            call_.in_cache.holds(slot < from.slot_count(), slot) ? static_cast<int>(slot) : -1);
    }
  }

  /// Drops the first, and adds `last`: registers have no addresses.
  TILEWRIGHT_DEVICE static void shift(Slots& slots, int last) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) slots[i] = i + 1 < kRounds ? slots[i + 1] : last;
  }

  /// `slot` is for the round from `tile` on.
  [[nodiscard]] TILEWRIGHT_DEVICE Place place_of(const LatentTask& task, int tile, int slot) const {
    const bool is_extra = key_in(task, tile) >= extra_start();
    const Divisor& page_size = call_.page_sizes[is_extra ? 1 : 0];
    return {slot >= 0, is_extra, slot / page_size, slot % page_size};
  }

  TILEWRIGHT_DEVICE void prefetch(const Place& place) const {
    if (!place.exists) return;
    const PagedCache& cache = selection(place.is_extra).cache;
    const std::byte* const row = row_in(cache, place);
    if constexpr (kPacked) prefetch_to_l2(packed_token(place).scales);
#pragma unroll
    for (int byte = 0; byte < (kPacked ? LatentToken::kDataBytes : 2 * kLatentChannels);
         byte += kSlabBytes) {
      if (kPacked || byte < cache.row_bytes) prefetch_to_l2(row + byte);
    }
  }

  [[nodiscard]] TILEWRIGHT_DEVICE LatentToken packed_token(const Place& place) const {
    return place.exists ? selection(place.is_extra).packed_token(place.page, place.offset)
                        : LatentToken{};
  }
  TILEWRIGHT_DEVICE static const std::byte* row_in(const PagedCache& cache, const Place& place) {
    return place.exists ? cache.row(place.page, 0, place.offset) : nullptr;
  }

  template <class Begin, class LookAhead>
  TILEWRIGHT_DEVICE void load_packed(const Place& own, int first_lane, const Begin& begin_tile,
                                     const LookAhead& look_ahead) {
    LatentTile& target = shared_.keys[item_ % 2];
    if (!call_.has_aligned_pages) {
      begin_tile();
      shared_.key_rings[1].wait_for_room(item_);
      store_unaligned(target, first_row_, packed_token(own), first_lane);
      return end_item();
    }
    const PackedRows rows(packed_token(own), first_lane);
    look_ahead();
    begin_tile();
    rows.store<0>(target.halves[0], first_row_);
    shared_.key_rings[0].filled(item_).arrive();
    shared_.key_rings[1].wait_for_room(item_);
    rows.store<1>(target.halves[1], first_row_);
    arrive_after_copies(shared_.key_rings[1].filled(item_++));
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
  Slots slots_ = {};
  unsigned tiles_ = 0;
  unsigned item_ = 0;  // Of the halves' rings, which values apart pass through too.
};

}  // namespace tilewright::cuda
