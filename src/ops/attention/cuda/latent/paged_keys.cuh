// Keys in the order of a request's pages.
#pragma once

#include "ops/attention/cuda/latent/line.cuh"
#include "ops/attention/cuda/latent/rows.cuh"

namespace tilewright::cuda {

/// Each loading warp has one, and brings one box of every tile.
class PagedKeys {
 public:
  using Call = LatentCall;
  static constexpr bool kSkipsKeys = false;

  TILEWRIGHT_DEVICE PagedKeys(const Call& call, LatentShared& shared, int warp)
      : call_(call), shared_(shared), warp_(warp) {}

  TILEWRIGHT_DEVICE unsigned total() {
    unsigned later = 0;
#pragma unroll 4
    for (int i = kWarp + lane_index(); i < call_.batch.request_count; i += kWarp) {
      later += length_of(call_.batch.request(i));
    }
    return cursor_.read(call_.batch, [&](const DeviceRequest& request) {
      return length_of(request);
    }) + __reduce_add_sync(kAllLanes, later);
  }

  TILEWRIGHT_DEVICE LinePlace seek(unsigned position) {
    const auto [request, start] = cursor_.seek(
        call_.batch, position, [&](const DeviceRequest& each) { return length_of(each); });
    return {request, start, task_length(request)};
  }

  /// While the task before it ends.
  TILEWRIGHT_DEVICE void prepare(const LatentTask& task) { look_up(task, 0); }

  TILEWRIGHT_DEVICE void load(const LatentTask& task) {
    const CacheHead head = head_of(task);
    const int row = warp_ * kBoxKeys;
#pragma unroll 1
    for (int tile = 0; tile < task.tiles; ++tile, ++item_) {
      const int key = task.first_key() + tile * kLatentKeys + row;
      if (tile > 0 && tile % kWarp == 0) look_up(task, tile);
      LatentTile& target = shared_.keys[item_ % 2];
      const auto fetch = [&](auto& into, int part) {
        Ring<2>& ring = shared_.key_rings[part];
        ring.wait_for_room(item_);
        boxes_.fetch<1>(into, row, ring.filled(item_), head, false, tile % kWarp, key,
                        part * 2 * kHalfChannels);
      };
      if (call_.has_rest) fetch(target.rest, LatentTile::kRest);
#pragma unroll 1
      for (int half = 0; half < 2; ++half) fetch(target.halves[half], half);
    }
  }

 private:
  static_assert(kBoxKeys == kWarpKeys);

  [[nodiscard]] TILEWRIGHT_DEVICE CacheHead head_of(const LatentTask& task) const {
    return {call_.batch, call_.maps, task.request, task.keys, 0};
  }
  TILEWRIGHT_DEVICE void look_up(const LatentTask& task, int first_tile) {
    boxes_.look_up(head_of(task),
                   task.first_key() + (first_tile + lane_index()) * kLatentKeys + warp_ * kBoxKeys);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned task_length(const DeviceRequest& request) const {
    return max(tiles_in(request.keys_seen_by(request.tokens)) >> call_.unit_bits, 1) +
           kLatentOverhead;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned length_of(const DeviceRequest& request) const {
    const unsigned row_tiles = (request.rows + kLatentRows - 1U) / kLatentRows;
    return (row_tiles + call_.team_size.value() - 1) / call_.team_size * task_length(request);
  }

  const Call& call_;
  LatentShared& shared_;
  int warp_;
  RequestCursor cursor_;
  Boxes boxes_;
  unsigned item_ = 0;
};

}  // namespace tilewright::cuda
