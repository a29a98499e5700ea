// Rows of int8 or e4m3, times an x of the same type. The tensor cores read both as they arrive.
#include "ops/quantized_linear/cuda/product/kernel.cuh"

namespace tilewright::cuda {
namespace {

/// Starts sums (+)= a stage · the tokens of x from `token` on.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void multiply_stage(SumOf<T>* sums, const StagedPart& part, const TileOperand& x,
                                      int token, bool adds) {
  const TileOperand codes(shared_at<Patch>(from_lane(part.at[kCodes], 0)));
  begin_products();
#pragma unroll
  for (int byte = 0; byte < kSlabBytes; byte += kDepthBytes) {
    group_multiply<T, kColumns>(sums, codes.at(0, byte), x.at(token, byte), adds || byte > 0);
  }
  end_products();
}

/// Without groups, so the whole sum stays in an i32.
struct Int8Engine {
  using Operand = std::int8_t;
  using Sum = int;
  static constexpr int kSlabs = 1;

  template <int kTokens>
  TILEWRIGHT_DEVICE static LaneChannels run(Feed<Operand, kTokens>& feed, const Tile& tile,
                                            int (&sums)[kTokens / 2]) {
    Barrier* previous = nullptr;
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      feed.wait_for_stage();
      const StagedPart part = feed.stage();
      feed.take_x();
      multiply_stage<Operand, kTokens>(sums, part, feed.x(), 0, true);
      wait_for_products<1>();
      feed.release_previous_x();
      if (stage > tile.stages.begin) previous->arrive();
      previous = &feed.leave_stage();
    }
    wait_for_products<0>();
    pin(sums);
    feed.release_x();
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the loop has run.
    if (!tile.stages.empty()) previous->arrive();
    return LaneChannels::in_order(feed.warp());
  }
};

/// The tensor cores keep only 14 bits of fp8 sums, so each stage's are added up in f32, with the
/// scales of any groups.
struct Float8Engine {
  using Operand = Float8E4M3;
  using Sum = float;
  static constexpr int kSlabs = 1;

  template <int kTokens>
  TILEWRIGHT_DEVICE static LaneChannels run(Feed<Operand, kTokens>& feed, const Tile& tile,
                                            float (&sums)[kTokens / 2]) {
    const ProductCall& call = feed.call();
    const LaneChannels own = LaneChannels::in_order(feed.warp());
    if (!call.weight.view.scales && call.x_scales.group_size == 0) {
      multiply<false>(feed, tile, sums,
                      [](const StagedPart& /*part*/, int /*input*/) { return Values<2>{1, 1}; });
    } else {
      const StagedScaling<2> scaling(call.weight, tile.part_start(feed.part()), own.channels);
      multiply<true>(feed, tile, sums, [&](const StagedPart& part, int input) {
        return scaling.scales(part, {scaling.group_of(part, input)});
      });
    }
    return own;
  }

 private:
  template <bool kHasGroups, int kTokens, class ScalesAt>
  TILEWRIGHT_DEVICE static void multiply(Feed<Operand, kTokens>& feed, const Tile& tile,
                                         float (&sums)[kTokens / 2], const ScalesAt& scales_at) {
    constexpr int kSpan = std::min(kTokens, 128);  // Partial sums of more would not fit.
    const bool x_has_groups = kHasGroups && feed.call().x_scales.group_size > 0;
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      feed.wait_for_stage();
      const StagedPart part = feed.stage();
      feed.take_x();
      Values<2> scales;
#pragma unroll
      for (int token = 0; token < kTokens; token += kSpan) {
        float partial[kSpan / 2];
        multiply_stage<Operand, kSpan>(partial, part, feed.x(), token, false);
        if (token == 0) scales = scales_at(part, stage * kPieceInputs);
        wait_for_products<0>();
        pin(partial);
        add_scaled<kSpan / 2>(
            sums + token / 2,
            [&](int i, float token_scale, float sum) {
              return fmaf(partial[i], scales[i / 2 % 2] * token_scale, sum);
            },
            x_has_groups ? feed.x_scales(0) + token : nullptr);
      }
      feed.leave_stage().arrive();
      feed.release_x();
    }
  }
};

}  // namespace

ProductKernels in_place_kernels(DType operand) {
  return operand == DType::kInt8 ? kernels_of<Int8Engine, 16, 32, 64, 128, 256>()
                                 : kernels_of<Float8Engine, 16, 32, 64, 128, 256>();
}

}  // namespace tilewright::cuda
