// The four warps that load: one for x, two for the weight, and one for the epilogue's terms.
#pragma once

#include "cuda/cluster.cuh"
#include "ops/quantized_linear/cuda/product/call.cuh"
#include "ops/quantized_linear/cuda/weights/scaling.cuh"

namespace tilewright::cuda {

class ProductProducer {
 public:
  TILEWRIGHT_DEVICE ProductProducer(const ProductCall& call, ProductShared& shared)
      : call_(call), shared_(shared) {}

  template <class Operand, int kTokens, int kSlabs>
  TILEWRIGHT_DEVICE void run(int warp) {
    if (warp == kWeightWarps + 1) prefetch_weight();
    if (warp == kWeightWarps && elect_lane() && call_.weight.depth() > 0) prefetch_map(call_.x_map);
    if (warp < kWeightWarps) {
      load_weight(warp);
    } else if (warp == kWeightWarps) {
      load_x<Operand, kTokens, kSlabs>();
    } else {
      load_terms<kTokens>();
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
  TILEWRIGHT_DEVICE void prefetch_weight() const {
    const Window& window = own_window();
    if (lane_index() >= kWindowLanes || !window.has_map) return;
    prefetch_map(window.map);
    const Tile tile = call_.schedule.first_tile();
    const int end =
        min(tile.stages.end, tile.stages.begin + (call_.is_read_once ? kEarlyStages : 0));
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < end; ++stage) {
      const int2 corner =
          window.corner(tile.part_start(own_part()), stage * call_.weight.stage_inputs);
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
    call_.schedule.for_each_tile([&](const Tile& tile) {
#pragma unroll 1
      for (int stage = tile.stages.begin; stage < tile.stages.end;
           ++stage, cursor.advance(call_.memory.stage_slots)) {
        if (turn++ % kWeightWarps != warp) continue;
        const int input = stage * weight.stage_inputs;
        const int2 corner = window.corner(tile.part_start(own_part()), input);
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
              from_lane(target, lane), {from_lane(corner.x, lane), from_lane(corner.y, lane)},
              lane_index(), kWarp);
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
    const bool shares = call_.schedule.sharers > 1;
    const int first_row = shares ? cluster_block() * kTokens / 2 : 0;
    Cursor cursor;
    call_.schedule.for_each_tile([&](const Tile& tile) {
      await_inputs();
      const int end = tile.stages.end * weight.stage_inputs;
#pragma unroll 1
      for (int input = tile.stages.begin * weight.stage_inputs; input < end;
           input += kSlotInputs, cursor.advance(call_.memory.x_slots)) {
        Slot& slot = (&dynamic_shared<Slot>(call_.memory.x))[cursor.slot];
        Barrier& filled = shared_.x_ring.filled[cursor.slot];
        shared_.x_ring.wait_for_room(cursor);
        if (sizeof(Operand) == 1 && call_.x_scales.group_size > 0) {
          load_x_scales<kTokens>(tile, input, cursor.slot);
          filled.await_copies();
          __syncwarp();
        }
        if (!elect_lane()) continue;
        filled.arrive_for(sizeof(Slot));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const int2 corner = {input * static_cast<int>(sizeof(Operand)) + slab * kSlabBytes,
                               tile.first_token + first_row};
          shares ? copy_box_to_pair(slot.slabs[slab][first_row], call_.x_map, corner, filled)
                 : copy_box(slot.slabs[slab], call_.x_map, corner, filled, Reuse::kOften);
        }
      }
    });
  }

  /// A row for each period of the slot.
  template <int kTokens>
  TILEWRIGHT_DEVICE void load_x_scales(const Tile& tile, int first_input, unsigned slot) const {
    const RowScales& scales = call_.x_scales;
    float* row = &dynamic_shared<float>(call_.memory.x_scales) + slot * kBatchSteps * kTokens;
#pragma unroll 1
    for (int input = first_input; input < first_input + kPieceInputs;
         input += call_.period, row += kTokens) {
      const float* const column = scales.data + min(input, call_.weight.depth() - 1) /
                                                    call_.x_group_size * scales.group_stride;
#pragma unroll 2
      for (int token = lane_index(); token < tile.tokens; token += kWarp) {
        copy_word(row[token], column + (tile.first_token + token) * scales.row_stride);
      }
    }
  }

  template <int kTokens>
  TILEWRIGHT_DEVICE void load_terms() {
    unsigned item = 0;
    call_.schedule.for_each_tile([&](const Tile& tile) {
      await_inputs();
      shared_.terms_ring.wait_for_room(item);
      TileTerms& terms = shared_.terms[item % 2];
      load_channel_terms(tile, terms);
      const bool per_token = call_.x_scales.group_size == 0;
#pragma unroll 2
      for (int token = lane_index(); token < kTokens; token += kWarp) {
        const int row = tile.first_token + min(token, tile.tokens - 1);
        terms.token_scales[token] = per_token ? call_.x_scales.at(row) : 1.0F;
        terms.token_zeros[token] = call_.x_zeros ? call_.x_zeros.narrowed(row) : 1;
      }
      shared_.terms_ring.filled(item++).arrive();
    });
  }

  /// A lane's four loads of each kind are in flight together.
  TILEWRIGHT_DEVICE void load_channel_terms(const Tile& tile, TileTerms& terms) const {
    constexpr int kEach = kTileChannels / kWarp;
    const WeightView& view = call_.weight.view;
    const int column = lane_index() * kEach;
    const int first = tile.first_channel(column / kPartChannels) + column % kPartChannels;
    const auto channel = [&](int i) { return min(first + i, static_cast<int>(view.channels) - 1); };
    const auto load = [&](DType dtype, const auto& address_of) {
      const std::byte* addresses[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) addresses[i] = address_of(channel(i));
      return scale_values<kEach>(
          dtype, [&]<class Bits>(int i) { return *reinterpret_cast<const Bits*>(addresses[i]); });
    };
    const auto store = [&](auto* target, const auto& value_at) {
      store_chunk(reinterpret_cast<float*>(target + column),
                  encode<float>(generate<kEach>(value_at)));
    };
    const GroupTable& table = call_.weight.channel_scales;
    auto scales = generate<kEach>([](int /*i*/) { return 1.0F; });
    if (table)
      scales = load(table.dtype, [&](int each) { return table.at(table.locate(each), 0); });
    const float factor = call_.product_scale * call_.unit * view.global_scale.value_or(0, 1.0F);
    store(terms.scales, [&](int i) { return scales[i] * factor; });

    const Rows& bias = call_.epilogue.bias;
    Values<kEach> biases{};
    if (bias) biases = load(bias.dtype(), [&](int each) { return bias.at(0, each); });
    store(terms.biases, [&](int i) { return biases[i]; });
    if (call_.weight_sums.count() == 0) return;
    store(terms.losses, [&](int i) { return *call_.weight_sums.row<float>(channel(i)); });
  }

  const ProductCall& call_;
  ProductShared& shared_;
};

}  // namespace tilewright::cuda
