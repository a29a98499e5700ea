// An int8 x, times packed 4-bit codes in groups of a multiple of 128.
#include "ops/quantized_linear/cuda/product/kernel.cuh"
#include "ops/quantized_linear/cuda/weights/packed.cuh"

namespace tilewright::cuda {
namespace {

/// Lanes read their own codes, and decode each piece while the one before it multiplies.
class NibbleEngine : public InOrder {
 public:
  using Operand = std::int8_t;
  using Sum = float;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE NibbleEngine(const ProductCall& call, int warp)
      : scaling_(call.weight, channels(warp).channels) {}

  template <int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<Operand, kTokens>& feed, const Tile& tile,
                                  float (&sums)[kTokens / 2]) const {
    if (tile.stages.empty()) return;
    Piece even;
    Piece odd;
    feed.wait_for_stage();
    decode(feed, 2 * tile.stages.begin, even);
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      add_piece(feed, even, sums, [&] {
        decode(feed, 2 * stage + 1, odd);
        pin(odd.codes);
        feed.leave_stage().arrive();
      });
      add_piece(feed, odd, sums, [&] {
        if (stage + 1 == tile.stages.end) return;
        feed.wait_for_stage();
        decode(feed, 2 * stage + 2, even);
      });
    }
  }

 private:
  struct Piece {
    Fragments codes;  ///< Less their zeros, or less 128 if those are larger.
    Values<2> scales;
    int rests[2];  ///< What then remains of the zeros.
  };

  template <int kTokens>
  TILEWRIGHT_DEVICE void decode(const Feed<Operand, kTokens>& feed, int index, Piece& piece) const {
    const StagedPart part = feed.stage();
    const int groups[1] = {scaling_.group_of(part, index * kPieceInputs)};
    int zeros[2];
    scaling_.zeros<false>(part, groups, zeros);
    piece.scales = scaling_.scales(part, groups);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      piece.rests[h] = min(kMiddleCode - zeros[h], 0);
      const unsigned shift = max(kMiddleCode - zeros[h], 0) * kEachByte;
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step) {
        const uint4& vector =
            shared_at<Patch>(part.at[kCodes])
                .at(channels(feed.warp()).channels[h], index % 2 * kBatchSteps + step);
        const uint2 words = reinterpret_cast<const uint2*>(&vector)[fragment_pair() % 2];
#pragma unroll
        for (int d = 0; d < 2; ++d) {
          piece.codes[4 * step + 2 * d + h] =
              (packed_quad(words, d, fragment_pair() / 2) + shift) ^ 0x80 * kEachByte;
        }
      }
    }
  }

  template <int kTokens, class Meanwhile>
  TILEWRIGHT_DEVICE static void add_piece(Feed<Operand, kTokens>& feed, Piece& piece,
                                          float (&sums)[kTokens / 2], const Meanwhile& meanwhile) {
    feed.take_x();
    int partial[kTokens / 2];
    feed.multiply(partial, piece.codes, 0, false);
    // The four warps multiply together.
    const bool has_rests = any_at<kGroupThreads>(kFirstPartBarrier + feed.part(),
                                                 (piece.rests[0] | piece.rests[1]) != 0);
    meanwhile();
    wait_for_products<0>();
    if (has_rests) {
#pragma unroll
      for (int i = 0; i < 4 * kBatchSteps; ++i)
        piece.codes[i] = (piece.rests[i % 2] & 0xFF) * kEachByte;
      feed.multiply(partial, piece.codes, 0);
      wait_for_products<0>();
    }
    pin(partial);
    add_scaled<kTokens / 2>(
        sums,
        [&](int i, float token_scale, float sum) {
          return fmaf(static_cast<float>(partial[i]), piece.scales[i / 2 % 2] * token_scale, sum);
        },
        feed.call().x_scales.group_size > 0 ? feed.x_scales(0) : nullptr);
    feed.release_x();
  }

  StagedScaling<2> scaling_;
};

}  // namespace

ProductKernels nibble_kernels() { return kernels_of<NibbleEngine, 16, 64, 128>(); }

}  // namespace tilewright::cuda
