// Products of an int8 or e4m3 x with codes that have to be decoded. A batch is a whole piece.
#pragma once

#include "ops/quantized_linear/cuda/product/feed.cuh"
#include "ops/quantized_linear/cuda/weights/runs.cuh"

namespace tilewright::cuda {

/// Stores a run to a patch: e4m3 as it is, and an integer code less `zero`, as an int8.
template <class T>
TILEWRIGHT_DEVICE void store_run(Patch& patch, int channel, unsigned input, const Quads& quads,
                                 int zero) {
  const Quads bytes = quads_from([&](int i) {
    return Float8<T> ? quads[i] : (quads[i] + (kMiddleCode - zero) * kEachByte) ^ 0x80 * kEachByte;
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    patch.at(channel, (input / kVectorBytes + half) % 8) = {
        bytes[4 * half], bytes[4 * half + 1], bytes[4 * half + 2], bytes[4 * half + 3]};
  }
}

/// Gives a warp the operand of each piece. A code less its zero can be too wide for an int8, and is
/// then the sum of three terms: the code less 128, and two halves of 128 less the zero.
template <class T>
class ByteOperand {
 public:
  TILEWRIGHT_DEVICE ByteOperand(const StagedWeight& weight, int warp)
      : view_(weight.view), decoder_(weight, warp) {}

  /// Calls `multiply(address, term)` with the `Patch` that has each term.
  template <int kTokens, class Multiply>
  TILEWRIGHT_DEVICE void for_each_term(const Feed<T, kTokens>& feed, const StagedPart& part,
                                       int input, const Multiply& multiply) const {
    const bool in_place = is_operand(view_);
    int terms = 1;
#pragma unroll 1
    for (int term = 0; term < terms; ++term) {
      if (!in_place)
        terms = store_term(feed.patch(), kFirstPartBarrier + feed.part(), part, input, term);
      multiply(in_place ? part.at[kCodes] : shared_address(&feed.patch()), term);
    }
  }

 private:
  using Decoder = RunDecoder<Float8<T> ? Codes::kFloat8 : Codes::kPlain>;

  /// Returns how many terms the piece has.
  [[nodiscard]] TILEWRIGHT_DEVICE int store_term(Patch& patch, int barrier, const StagedPart& part,
                                                 int first_input, int term) const {
    const StagedScaling<1>& scaling = decoder_.scaling();
    bool has_rest = false;
    __syncwarp();
#pragma unroll 1
    for (int first = first_input; first < first_input + kPieceInputs; first += kWarpInputs) {
      const int input = first + Decoder::run_start();
      int zeros[1] = {kMiddleCode};
      if (!Float8<T>) scaling.template zeros<true>(part, {scaling.group_of(part, input)}, zeros);
      const int lost = bits_of(view_.code) == 8 ? kMiddleCode : min(zeros[0], kMiddleCode);
      has_rest |= lost != zeros[0];
      if (term == 0) {
        Scaling unused[2];
        store_run<T>(patch, decoder_.channel(), input, decoder_.codes(part, input, unused), lost);
      } else {
        const unsigned half = kMiddleCode + ((lost - zeros[0] + term - 1) >> 1);
        store_run<T>(patch, decoder_.channel(), input,
                     quads_from([&](int /*i*/) { return half * kEachByte; }), kMiddleCode);
      }
    }
    __syncwarp();
    // The four warps multiply together.
    return !Float8<T> && any_at<kGroupThreads>(barrier, has_rest) ? 3 : 1;
  }

  const WeightView& view_;
  Decoder decoder_;
};

/// int8 without groups: the tensor cores keep the whole sum in an i32.
class ExactEngine : public InOrder {
 public:
  using Operand = std::int8_t;
  using Sum = int;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE ExactEngine(const ProductCall& call, int warp) : operand_(call.weight, warp) {}

  template <int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<Operand, kTokens>& feed, const Tile& tile,
                                  int (&sums)[kTokens / 2]) const {
    feed.template for_each<kPieceInputs>(tile, [&](const StagedPart& part, int input) {
      operand_.for_each_term(feed, part, input, [&](unsigned patch, int term) {
        wait_for_products<0>();
        Fragments fragments;
        load_fragments(fragments, patch, feed.warp());
        if (term == 0) {
          feed.release_x();
          feed.take_x();
        }
        feed.multiply(sums, fragments, 0);
      });
    });
    wait_for_products<0>();
    pin(sums);
    feed.release_x();
  }

 private:
  ByteOperand<Operand> operand_;
};

/// Partial sums are scaled and added up in f32 after each period. That serves groups, and also
/// e4m3 without them, whose sums keep only 14 bits in the tensor cores.
template <class T>
class PromotingEngine : public InOrder {
 public:
  using Operand = T;
  using Sum = float;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE PromotingEngine(const ProductCall& call, int warp)
      : operand_(call.weight, warp), scaling_(call.weight, channels(warp).channels) {}

  template <int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens>& feed, const Tile& tile,
                                  float (&sums)[kTokens / 2]) const {
    const ProductCall& call = feed.call();
    feed.template for_each<kPieceInputs>(tile, [&](const StagedPart& part, int input) {
      const auto scales_at = [&](int at) {
        return scaling_.scales(part, {scaling_.group_of(part, at)});
      };
      feed.take_x();
      operand_.for_each_term(feed, part, input, [&](unsigned patch, int /*term*/) {
        if (call.period == kPieceInputs) {
          add_period<kBatchSteps>(feed, sums, patch, 0, [&] { return scales_at(input); });
        } else {
#pragma unroll 1
          for (int step = 0; step < kBatchSteps; ++step) {
            add_period<1>(feed, sums, patch, step,
                          [&] { return scales_at(input + step * kDepthBytes); });
          }
        }
      });
      feed.release_x();
    });
  }

 private:
  template <int kSteps, int kTokens, class Scales>
  TILEWRIGHT_DEVICE static void add_period(Feed<T, kTokens>& feed, float (&sums)[kTokens / 2],
                                           unsigned patch, int period, const Scales& load_scales) {
    unsigned fragments[4 * kSteps];
    load_fragments(fragments, patch, feed.warp(), period);
    SumOf<T> partial[kTokens / 2];
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      group_multiply<T, kTokens>(partial, fragments + 4 * step,
                                 feed.x().at(0, (period + step) * kDepthBytes & (kSlabBytes - 1)),
                                 step > 0);
    }
    end_products();
    const Values<2> scales = load_scales();
    wait_for_products<0>();
    pin(partial);
    add_scaled<kTokens / 2>(
        sums,
        [&](int i, float token_scale, float sum) {
          return fmaf(static_cast<float>(partial[i]), scales[i / 2 % 2] * token_scale, sum);
        },
        feed.call().x_scales.group_size > 0 ? feed.x_scales(period) : nullptr);
  }

  ByteOperand<T> operand_;
  StagedScaling<2> scaling_;
};

/// For the rest: offsets, ggml's blocks, and groups of any shape. Each step
/// is multiplied once for each group in it, with the other inputs masked, and once more by ones for
/// the zeros and offsets.
template <class T>
class MaskingEngine : public InOrder {
 public:
  using Operand = T;
  using Sum = float;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE MaskingEngine(const ProductCall& call, int warp)
      : decoder_(call.weight, warp) {}

  template <int kTokens>
  // NOLINTNEXTLINE(readability-function-cognitive-complexity): pieces, steps and groups nest.
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens>& feed, const Tile& tile,
                                  float (&sums)[kTokens / 2]) const {
    const StagedWeight& weight = feed.call().weight;
    const bool self_scaled = !Float8<T> && is_ggml(weight.view.code);
    const LookedUpScaling table(weight, tile.place(feed.part()), decoder_.channel());
    feed.template for_each<kPieceInputs>(tile, [&](const StagedPart& part, int first_input) {
      feed.take_x();
      Scaling halves[2];
#pragma unroll 1
      for (int step = 0; step < kBatchSteps; ++step) {
        const int input = first_input + step * kRunInputs;
        if (step % 2 == 0) {
          const int run = input + Decoder::run_start();
          __syncwarp();
          store_run<T>(feed.patch(), decoder_.channel(), run, decoder_.codes(part, run, halves),
                       kMiddleCode);
          __syncwarp();
        }
        unsigned codes[4];
        load_fragments(codes, shared_address(&feed.patch()), feed.warp(), step);
        const int own_group =
            self_scaled ? lane_index() / kHalfRun
                        : LookedUpScaling::group_of(weight, tile.matrix, input + lane_index());
        for (unsigned left = __ballot_sync(kAllLanes, own_group >= 0 ? 1 : 0); left != 0;) {
          const int group = from_lane(own_group, __ffs(static_cast<int>(left)) - 1);
          const unsigned members = __ballot_sync(kAllLanes, own_group == group ? 1 : 0);
          left &= ~members;
          // NOLINTBEGIN(readability-avoid-nested-conditional-operator)
          const Scaling scaling = !self_scaled ? table.at(group)
                                  : group == 0 ? halves[0]
                                               : halves[1];
          // NOLINTEND(readability-avoid-nested-conditional-operator)
          add_group(feed, sums, step, codes, members, scaling);
        }
      }
      feed.release_x();
    });
  }

 private:
  using Decoder = RunDecoder<Float8<T> ? Codes::kFloat8 : Codes::kAll>;

  /// `members` has a bit for each input of the step. `of_run` is for the lane's run and channel.
  template <int kTokens>
  TILEWRIGHT_DEVICE static void add_group(Feed<T, kTokens>& feed, float (&sums)[kTokens / 2],
                                          int step, const unsigned (&codes)[4], unsigned members,
                                          const Scaling& of_run) {
    unsigned ones[4];
    unsigned kept[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ones[i] = ggml::spread_bits(members >> (i / 2 * 16 + 4 * fragment_pair()));
      kept[i] = codes[i] & ones[i] * 0xFF;
    }
    SumOf<T> products[kTokens / 2];
    SumOf<T> inputs[kTokens / 2] = {};
    const std::uint64_t x = feed.x().at(0, step * kDepthBytes & (kSlabBytes - 1));
    pin(ones);
    pin(kept);
    begin_products();
    group_multiply<T, kTokens>(products, kept, x, false);
    if constexpr (!Float8<T>) group_multiply<T, kTokens>(inputs, ones, x, false);
    end_products();
    Scaling scalings[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int lane = step % 2 * kWarpChannels + 8 * h + fragment_row();
      scalings[h] = {from_lane(of_run.scale, lane), from_lane(of_run.offset, lane),
                     from_lane(of_run.zero, lane)};
    }
    wait_for_products<0>();
    pin(products);
    pin(inputs);
    add_scaled<kTokens / 2>(
        sums,
        [&](int i, float token_scale, float sum) {
          const Scaling& scaling = scalings[i / 2 % 2];
          const auto steps =
              static_cast<float>(products[i] + (kMiddleCode - scaling.zero) * inputs[i]);
          return fmaf(fmaf(steps, scaling.scale, scaling.offset * inputs[i]), token_scale, sum);
        },
        feed.call().x_scales.group_size > 0 ? feed.x_scales(step) : nullptr);
  }

  Decoder decoder_;
};

}  // namespace tilewright::cuda
