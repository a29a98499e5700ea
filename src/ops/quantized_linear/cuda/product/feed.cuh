// A consumer warp's end of the rings of x and of the weight.
#pragma once

#include "cuda/mma.cuh"
#include "ops/quantized_linear/cuda/product/call.cuh"

namespace tilewright::cuda {

template <class Operand, int kTokens, int kSlabs = 1>
class Feed {
 public:
  TILEWRIGHT_DEVICE Feed(const ProductCall& call, ProductShared& shared, int consumer_warp)
      : call_(call),
        shared_(shared),
        consumer_warp_(consumer_warp),
        base_(kept_address(&dynamic_shared<std::byte>())),
        x_emptied_(lane_index() < call.schedule.sharers
                       ? shared.x_ring.emptied[0].address_in(cluster_block() ^ lane_index())
                       : 0) {
    asm volatile("" : "+r"(x_emptied_));  // Or each use would work it out again.
  }

  [[nodiscard]] TILEWRIGHT_DEVICE const ProductCall& call() const { return call_; }
  [[nodiscard]] TILEWRIGHT_DEVICE int part() const { return consumer_warp_ >> 2; }
  /// In its part.
  [[nodiscard]] TILEWRIGHT_DEVICE int warp() const { return consumer_warp_ & (kGroupWarps - 1); }
  [[nodiscard]] TILEWRIGHT_DEVICE Patch& patch() const {
    // Stores to it through `shared_at` send nvcc 13.0 into an endless loop.
    return (&dynamic_shared<Patch>(call_.memory.patches))[part()];
  }

  TILEWRIGHT_DEVICE void wait_for_stage() const { shared_.stage_ring.wait_for(stage_); }
  [[nodiscard]] TILEWRIGHT_DEVICE StagedPart stage() const {
    return shared_.parts[stage_.slot][part()];
  }

  /// Moves on to the next stage, and returns the barrier at which to release this one.
  TILEWRIGHT_DEVICE Barrier& leave_stage() {
    Barrier& emptied = shared_.stage_ring.emptied[stage_.slot];
    stage_.advance(call_.memory.stage_slots);
    return emptied;
  }

  /// Calls `visit(part, input)` for each `kInputs` of the tile. Those past the depth are zeros.
  template <int kInputs, class Visit>
  TILEWRIGHT_DEVICE void for_each(const Tile& tile, const Visit& visit) {
    const int step = call_.weight.stage_inputs;
#pragma unroll 1
    for (int input = tile.stages.begin * step; input < tile.stages.end * step;) {
      wait_for_stage();
      const StagedPart staged = stage();
#pragma unroll 1
      for (const int end = input + step; input < end; input += kInputs) visit(staged, input);
      leave_stage().arrive();
    }
  }

  /// Starts sums (+)= fragments · a slab of the newest slot of x.
  TILEWRIGHT_DEVICE void multiply(SumOf<Operand> (&sums)[kTokens / 2], Fragments& fragments,
                                  int slab, bool adds = true) const {
    pin(fragments);
    begin_products();
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      group_multiply<Operand, kTokens>(
          sums, fragments + 4 * step,
          x().at(0, (slab & (kSlabs - 1)) * kSlabBytes + step * kDepthBytes), adds || step > 0);
    }
    end_products();
  }

  /// Waits for the next slot of x, and holds it.
  TILEWRIGHT_DEVICE void take_x() {
    shared_.x_ring.wait_for(next_x_);
    previous_slot_ = slot_;
    slot_ = static_cast<int>(next_x_.slot);
    next_x_.advance(call_.memory.x_slots);
  }

  /// Lets the newest slot go, if it is still held.
  TILEWRIGHT_DEVICE void release_x() {
    release(slot_);
    slot_ = kNone;
  }
  TILEWRIGHT_DEVICE void release_previous_x() { release(previous_slot_); }

  /// These two are of the newest slot.
  [[nodiscard]] TILEWRIGHT_DEVICE TileOperand x() const {
    return TileOperand((&shared_at<Slot>(base_ + call_.memory.x))[slot_]);
  }
  [[nodiscard]] TILEWRIGHT_DEVICE const float* x_scales(int period) const {
    return &shared_at<float>(base_ + call_.memory.x_scales) +
           (slot_ * call_.memory.periods + period) * kTokens;
  }

 private:
  using Slot = SwizzledTile<kTokens, kSlabs * kSlabBytes>;
  static constexpr int kNone = -1;

  TILEWRIGHT_DEVICE void release(int slot) {
    __syncwarp();
    if (x_emptied_ != 0 && slot != kNone)
      Barrier::arrive_in_cluster(x_emptied_ + slot * sizeof(Barrier));
  }

  const ProductCall& call_;
  ProductShared& shared_;
  int consumer_warp_;
  int base_;
  unsigned x_emptied_;  ///< A lane for each block that shares x has its first such barrier.
  Cursor stage_;
  Cursor next_x_;
  int slot_ = kNone;
  int previous_slot_ = kNone;
};

/// sums += partial · the channel's scale · the token's, if there are `token_scales`.
template <int kCount, class Partial>
TILEWRIGHT_DEVICE void add_scaled(float* sums, const Partial& partial_at,
                                  const float* token_scales) {
  if (token_scales == nullptr) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = partial_at(i, 1.0F, sums[i]);
    return;
  }
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    const auto vector = reinterpret_cast<const float4*>(token_scales + 2 * first)[fragment_pair()];
    const auto scales = bits_as<Values<4>>(vector);
#pragma unroll
    for (int i = first; i < first + 8; ++i)
      sums[i] = partial_at(i, scales[i / 4 % 2 * 2 + i % 2], sums[i]);
  }
}

/// The two channels of a part that a lane has in its fragments and sums.
struct LaneChannels {
  int channels[2];
  bool are_in_order = false;

  TILEWRIGHT_DEVICE static LaneChannels in_order(int warp) {
    const int first = warp * kWarpChannels + fragment_row();
    return {{first, first + 8}, true};
  }
  TILEWRIGHT_DEVICE static LaneChannels side_by_side(int warp) {
    const int first = warp * kWarpChannels + 2 * fragment_row();
    return {{first, first + 1}};
  }
};

/// The base of engines whose lanes have their channels in order.
struct InOrder {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) { return LaneChannels::in_order(warp); }
};

/// A warp's fragments for the steps from `first` on, from a `Patch` that is in the inputs' order.
template <int kRegisters>
TILEWRIGHT_DEVICE void load_fragments(unsigned (&fragments)[kRegisters], unsigned patch, int warp,
                                      int first = 0) {
#pragma unroll
  for (int step = 0; step < kRegisters / 4; ++step) {
    const uint4 matrices = load_matrices(
        shared_at<Patch>(patch).at(warp * kWarpChannels + lane_index() % kWarpChannels,
                                   (2 * (first + step) + lane_index() / kWarpChannels) & 7));
    memcpy(fragments + 4 * step, &matrices, sizeof(matrices));
  }
}

}  // namespace tilewright::cuda
