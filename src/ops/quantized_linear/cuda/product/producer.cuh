// The four warps that load: one for x, two for the weight, and one that follows the schedule and
// fetches the epilogue's terms.
#pragma once

#include "cuda/cluster.cuh"
#include "ops/quantized_linear/cuda/product/terms.cuh"

namespace tilewright::cuda {

class ProductProducer {
 public:
  TILEWRIGHT_DEVICE ProductProducer(const ProductCall& call, ProductShared& shared)
      : call_(call), shared_(shared) {}

  template <class Operand, int kTokens, int kSlabs>
  TILEWRIGHT_DEVICE void run(int warp) {
    if (warp == 0 && lane_index() < kWindowLanes && own_window().has_map)
      prefetch_map(own_window().map);
    if (warp == kWeightWarps && elect_lane() && call_.weight.depth() > 0) prefetch_map(call_.x_map);
    if (warp < kWeightWarps) {
      load_weight(warp);
    } else if (warp == kWeightWarps) {
      load_x<Operand, kTokens, kSlabs>();
    } else {
      follow_schedule<kTokens>();
    }
    finish_copies();
  }

 private:
  static constexpr int kWeightWarps = 2;
  static constexpr int kEarlyStages = 4;
  static constexpr int kWindowLanes = kSources * kTileParts;

  /// Each window of each part has a lane.
  [[nodiscard]] TILEWRIGHT_DEVICE const Window& own_window() const {
    return call_.weight.windows[min(lane_index() / kTileParts, kSources - 1)];
  }
  TILEWRIGHT_DEVICE static int own_part() { return lane_index() % kTileParts; }

  /// Keeps memory busy while the previous kernel ends.
  TILEWRIGHT_DEVICE void prefetch_weight(const Tile& tile) const {
    const Window& window = own_window();
    if (lane_index() >= kWindowLanes || !window.has_map) return;
    const int end = min(tile.stages.end, tile.stages.begin + kEarlyStages);
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < end; ++stage) {
      const int3 corner = window.corner(tile.place(own_part()), stage * call_.weight.stage_inputs);
      prefetch_box(window.map, window.box_corner(corner));
    }
  }

  // NOLINTNEXTLINE(readability-function-cognitive-complexity): the order of its steps matters.
  TILEWRIGHT_DEVICE void load_weight(int warp) {
    const StagedWeight& weight = call_.weight;
    const Window& window = own_window();
    const bool present = lane_index() < kWindowLanes && window;
    const bool by_engine = present && window.has_map;
    const unsigned by_hand = __ballot_sync(kAllLanes, present && !by_engine ? 1 : 0);
    const int engine_bytes = window.rows * window.pitch;
    const int offset = kept_address(&dynamic_shared<std::byte>(call_.memory.stages)) +
                       window.offset + own_part() * window.bytes;
    const Reuse reuse =
        call_.is_read_once && lane_index() / kTileParts == kCodes ? Reuse::kOnce : Reuse::kOften;
    Cursor cursor;
    unsigned turn = 0;
    shared_.tiles.for_each([&](const Tile& tile, const Tile& /*stored*/) {
#pragma unroll 1
      for (int stage = tile.stages.begin; stage < tile.stages.end;
           ++stage, cursor.advance(call_.memory.stage_slots)) {
        if (turn++ % kWeightWarps != warp) continue;
        const int input = stage % call_.weight_stages * weight.stage_inputs;
        const int3 corner = window.corner(tile.place(own_part()), input);
        const int target = offset + static_cast<int>(cursor.slot) * weight.stage_bytes;
        Barrier& filled = shared_.stage_ring.filled[cursor.slot];
        shared_.stage_ring.wait_for_room(cursor);
        if (turn <= kWeightWarps) await_inputs();
        if (by_engine) {
          filled.expect(engine_bytes);
          copy_box(&shared_at<std::byte>(target), window.map, window.box_corner(corner), filled,
                   reuse);
        }
        if (lane_index() < kWindowLanes) {
          StagedPart& part = shared_.parts[cursor.slot][own_part()];
          part.at[lane_index() / kTileParts] = target + window.phase(corner);
          if (lane_index() < kTileParts) part.first_group = input / weight.group_size;
        }
        for (unsigned left = by_hand; left != 0; left &= left - 1) {
          const int lane = __ffs(static_cast<int>(left)) - 1;
          weight.windows[lane / kTileParts].copy(
              from_lane(target, lane),
              {from_lane(corner.x, lane), from_lane(corner.y, lane), corner.z}, lane_index(),
              kWarp);
        }
        if (by_hand != 0) filled.await_copies();
        filled.arrive_alone();
      }
    });
  }

  template <class Operand, int kTokens, int kSlabs>
  TILEWRIGHT_DEVICE void load_x() {
    constexpr int kSlotInputs = kSlabs * kSlabBytes / sizeof(Operand);
    using Slot = SwizzledTile<kTokens, kSlabs * kSlabBytes>;
    const StagedWeight& weight = call_.weight;
    constexpr int kBandTokens = kTokens / bands_in_tile(kTokens);
    Cursor cursor;
    shared_.tiles.for_each([&](const Tile& tile, const Tile& /*stored*/) {
      await_inputs();
      const int rows =
          kTokens == kBandTokens ? kTokens : (tile.tokens + kBandTokens - 1) & -kBandTokens;
      const int first_token = from_lane(tile.first_token, 0);
      const int end = tile.stages.end * weight.stage_inputs;
#pragma unroll 1
      for (int input = tile.stages.begin * weight.stage_inputs; input < end;
           input += kSlotInputs, cursor.advance(call_.memory.x_slots)) {
        Slot& slot = (&dynamic_shared<Slot>(call_.memory.x))[cursor.slot];
        Barrier& filled = shared_.x_ring.filled[cursor.slot];
        shared_.x_ring.wait_for_room(cursor);
        if (elect_lane())
          copy_x(slot, {input * static_cast<int>(sizeof(Operand)), first_token}, rows, filled);
        if (sizeof(Operand) == 1 && call_.x_scales.group_size > 0) {
          load_x_scales<kTokens>(tile, input, cursor.slot);
          filled.await_copies();
        }
        filled.arrive();
      }
    });
  }

  /// By one lane. Blocks that share x each copy half of every band, for both.
  template <class Slot>
  TILEWRIGHT_DEVICE void copy_x(Slot& slot, int2 first, int rows, Barrier& filled) const {
    constexpr int kBands = bands_in_tile(Slot::kRows);
    constexpr int kBandTokens = Slot::kRows / kBands;
    const bool shares = call_.schedule.sharers > 1;
    filled.expect(rows * Slot::kSlabs * kSlabBytes);
#pragma unroll
    for (int box = 0; box < Slot::kSlabs * kBands; ++box) {
      const int slab = box % Slot::kSlabs;
      const int row = box / Slot::kSlabs * kBandTokens + (shares ? block_ * kBandTokens / 2 : 0);
      if (row >= rows) break;
      const int3 corner = {first.x + slab * kSlabBytes, first.y + row, 0};
      shares ? copy_box_to_pair(slot.slabs[slab][row], call_.x_map, corner, filled)
             : copy_box(slot.slabs[slab][row], call_.x_map, corner, filled, Reuse::kOften);
    }
  }

  /// A row for each period of the slot.
  template <int kTokens>
  TILEWRIGHT_DEVICE void load_x_scales(const Tile& tile, int first_input, unsigned slot) const {
    const RowScales& scales = call_.x_scales;
    float* row =
        &dynamic_shared<float>(call_.memory.x_scales) + slot * call_.memory.periods * kTokens;
#pragma unroll 1
    for (int input = first_input; input < first_input + kPieceInputs;
         input += call_.period, row += kTokens) {
      const float* source =
          scales.data + (tile.first_token + lane_index()) * scales.row_stride +
          min(input, call_.weight.depth() - 1) / call_.x_group_size * scales.group_stride;
#pragma unroll
      for (int first = 0; first < kTokens; first += kWarp, source += kWarp * scales.row_stride) {
        if (first + lane_index() < tile.tokens)
          copy_word(row[first + x_scale_place(lane_index())], source);
      }
    }
  }

  template <int kTokens>
  TILEWRIGHT_DEVICE void follow_schedule() {
    SegmentWalk walk(call_.segments, kTokens);
    if (walk) await_inputs();
    Cursor cursor;
#pragma unroll 1
    for (unsigned item = 0;; ++item, cursor.advance(terms_slots(kTokens))) {
      const Tile tile = call_.schedule.tile(blockIdx.x + item * gridDim.x, walk);
      shared_.tiles.push(item, tile);
      if (tile.tokens == 0) return;
      if (item == 0 && !walk && call_.is_read_once) prefetch_weight(tile);
      await_inputs();
      shared_.terms_ring.wait_for_room(cursor);
      TileTerms<kTokens>& terms = terms_of<kTokens>(call_, cursor);
      load_channel_terms(call_, tile, terms);
      load_token_terms(call_, tile, terms);
      shared_.terms_ring.filled[cursor.slot].arrive();
    }
  }

  const ProductCall& call_;
  ProductShared& shared_;
  int block_ = from_lane(cluster_block(), 0);
};

}  // namespace tilewright::cuda
