// Rows of x's own type. The tensor cores read both operands as they arrive.
#include "ops/quantized_linear/cuda/product/kernel.cuh"

namespace tilewright::cuda {
namespace {

/// Starts sums (+)= a stage · the tokens of x from `token` on.
template <class T, int kColumns, bool kTransposed = false>
TILEWRIGHT_DEVICE void multiply_stage(SumOf<T>* sums, const TileOperand& codes,
                                      const TileOperand& x, int token, bool adds) {
  begin_products();
#pragma unroll
  for (int byte = 0; byte < kSlabBytes; byte += kDepthBytes) {
    if constexpr (kTransposed) {
      group_multiply_transposed<T, kColumns>(sums, codes.at(byte / sizeof(T), 0), x.at(token, byte),
                                             true);
    } else {
      group_multiply<T, kColumns>(sums, codes.at(0, byte), x.at(token, byte), adds || byte > 0);
    }
  }
  end_products();
}

TILEWRIGHT_DEVICE TileOperand codes_of(const StagedPart& part) {
  return TileOperand(shared_at<Patch>(from_lane(part.at[kCodes], 0)));
}

/// 16-bit floats, or int8 without groups: the whole sum stays in the tensor cores.
template <class T>
class SummingEngine : public InOrder {
 public:
  using Operand = T;
  using Sum = SumOf<T>;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE SummingEngine(const ProductCall& call, int /*warp*/) : weight_(call.weight) {}

  template <int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens>& feed, const Tile& tile,
                                  Sum (&sums)[kTokens / 2]) const {
    if constexpr (sizeof(T) == 2) {
      if (weight_.view.format == WeightFormat::kColumns)
        return multiply<kTokens, true>(feed, tile, sums);
    }
    // A segment's last tile is often short.
    if constexpr (bands_in_tile(kTokens) > 1) {
      if (tile.tokens <= kTokens / 4) return multiply<kTokens / 4, false>(feed, tile, sums);
      if (tile.tokens <= kTokens / 2) return multiply<kTokens / 2, false>(feed, tile, sums);
    }
    multiply<kTokens, false>(feed, tile, sums);
  }

 private:
  template <int kColumns, bool kTransposed, int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens>& feed, const Tile& tile,
                                  Sum (&sums)[kTokens / 2]) const {
    Barrier* previous = nullptr;
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      feed.wait_for_stage();
      // Only the copy engine's writes reach the tensor cores without a fence.
      if (!weight_.windows[kCodes].has_map) fence_async_proxy();
      const TileOperand codes = codes_of(feed.stage());
      feed.take_x();
      multiply_stage<T, kColumns, kTransposed>(sums, codes, feed.x(), 0, true);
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
  }

  const StagedWeight& weight_;
};

/// The tensor cores keep only 14 bits of fp8 sums, so each stage's are added up in f32, with the
/// scales of any groups.
class Float8Engine : public InOrder {
 public:
  using Operand = Float8E4M3;
  using Sum = float;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE Float8Engine(const ProductCall& call, int warp)
      : scaling_(call.weight, channels(warp).channels) {}

  template <int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<Operand, kTokens>& feed, const Tile& tile,
                                  float (&sums)[kTokens / 2]) const {
    if (tile.stages.empty()) return;
    const GroupTable& scales = feed.call().weight.view.scales;
    const auto scales_at = [&](const StagedPart& part, int input) {
      return scaling_.scales(part, {scaling_.group_of(part, input)});
    };
    if (!scales && feed.call().x_scales.group_size == 0) {
      multiply<false>(feed, tile, sums,
                      [](const StagedPart& /*part*/, int /*input*/) { return Values<2>{1, 1}; });
    } else if (kTokens > 64 && scales.channels_each % kWarpChannels == 0) {
      // With one scale for both channels, its products with x's are half as many.
      multiply<true>(feed, tile, sums, [&](const StagedPart& part, int input) {
        const float scale = scales_at(part, input)[0];
        return Values<2>{scale, scale};
      });
    } else {
      multiply<true>(feed, tile, sums, scales_at);
    }
  }

 private:
  /// One group of warps adds while the other multiplies, so all else waits for a running product.
  template <bool kHasGroups, int kTokens, class ScalesAt>
  TILEWRIGHT_DEVICE static void multiply(Feed<Operand, kTokens>& feed, const Tile& tile,
                                         float (&sums)[kTokens / 2], const ScalesAt& scales_at) {
    constexpr int kSpan = std::min(kTokens, 128);  // Partial sums of more would not fit.
    const bool x_has_groups = kHasGroups && feed.call().x_scales.group_size > 0;
    const auto take_stage = [&] {
      feed.wait_for_stage();
      feed.take_x();
      return codes_of(feed.stage());
    };
    TileOperand codes = take_stage();
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      Values<2> scales;
      const float* const token_scales = x_has_groups ? feed.x_scales(0) : nullptr;
#pragma unroll
      for (int token = 0; token < kTokens; token += kSpan) {
        float partial[kSpan / 2];
        multiply_stage<Operand, kSpan>(partial, codes, feed.x(), token, false);
        if (token == 0) {
          feed.release_previous_x();
          scales = scales_at(feed.stage(), stage * kPieceInputs);
        }
        const bool is_last = token + kSpan == kTokens;
        Barrier* const emptied = is_last ? &feed.leave_stage() : nullptr;
        if (is_last && stage + 1 < tile.stages.end) codes = take_stage();
        wait_for_products<0>();
        pin(partial);
        if (is_last) emptied->arrive();
        add_scaled<kSpan / 2>(
            sums + token / 2,
            [&](int i, float token_scale, float sum) {
              return fmaf(partial[i], scales[i / 2 % 2] * token_scale, sum);
            },
            x_has_groups ? token_scales + token : nullptr);
      }
    }
    feed.release_x();
  }

  StagedScaling<2> scaling_;
};

template <class Engine>
ProductKernels all_sizes() {
  return kernels_of<Engine, 16, 32, 64, 128, 256>();
}

}  // namespace

ProductKernels in_place_kernels(DType operand) {
  if (operand == DType::kBFloat16) return all_sizes<SummingEngine<BFloat16>>();
  if (operand == DType::kFloat16) return all_sizes<SummingEngine<Float16>>();
  return operand == DType::kInt8 ? all_sizes<SummingEngine<std::int8_t>>()
                                 : all_sizes<Float8Engine>();
}

}  // namespace tilewright::cuda
