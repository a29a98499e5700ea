// Which tiles of the product a block computes. Nothing else knows how they are shared out.
#pragma once

#include "ops/quantized_linear/cuda/weights/stage.cuh"
#include "tilewright/activation.h"

namespace tilewright::cuda {

/// A tile has two parts of the weight, one for each group of consumers.
inline constexpr int kTileParts = 2;
inline constexpr int kTileChannels = kTileParts * kPartChannels;

struct Tile {
  int first_token;
  int tokens;
  int first_output;
  int outputs;  ///< It can be 0 or less in the second block of a pair.
  RangeOf<int> stages;
  /// The first channel that counts in each part. The part itself starts at a multiple of 64.
  int first_channels[kTileParts];

  [[nodiscard]] TILEWRIGHT_DEVICE int first_channel(int part) const {
    return part == 0 ? first_channels[0] : first_channels[1];
  }
  [[nodiscard]] TILEWRIGHT_DEVICE int part_start(int part) const {
    return first_channel(part) & -kPartChannels;
  }
};

/// The blocks of a cluster either split one tile's inputs, or take neighbouring tiles and share x.
struct DenseSchedule {
  /// Blocks that run together stay within this many tokens, whose x then stays in L2.
  static constexpr int kBandTokens = 2048;

  int tokens;
  int width;
  Gate gate;
  int stages;
  int tile_tokens;
  Divisor splits;
  int sharers;  ///< 1 or 2.
  Divisor token_tiles_in_band;
  Divisor token_tiles_in_last_band;
  Divisor tiles_in_band;
  int first_of_last_band;
  int count;  ///< Of tiles, times `splits`.

  DenseSchedule() = default;
  DenseSchedule(int64_t token_count, int64_t out_width, Gate out_gate, int stage_count,
                int tokens_each, int split_count, int sharer_count);

  /// If a gate's halves do not meet between two parts, each part of the first half pairs with two
  /// of the second, in a tile each.
  static int64_t channel_tiles(int64_t width, Gate gate) {
    if (gate != Gate::kHalves)
      return ceil_div(gate == Gate::kNone ? width : 2 * width, kTileChannels);
    return ceil_div(width, kPartChannels) * (width % kPartChannels == 0 ? 1 : 2);
  }

  template <class Visit>
  TILEWRIGHT_DEVICE void for_each_tile(const Visit& visit) const {
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < count; index += gridDim.x) visit(tile(index));
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Tile first_tile() const { return tile(blockIdx.x); }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE Tile tile(unsigned index) const {
    const int split = index % splits;
    const int shift = sharers - 1;
    const int number = index / splits >> shift;
    const int in_band = number % tiles_in_band;
    const Divisor& band =
        number < first_of_last_band ? token_tiles_in_band : token_tiles_in_last_band;
    const int token_tile = number / tiles_in_band * token_tiles_in_band.value() + in_band % band;
    const int channel_tile = (in_band / band << shift) + static_cast<int>(index & shift);

    Tile result{.first_token = token_tile * tile_tokens,
                .stages = {stages * split / splits, stages * (split + 1) / splits}};
    result.tokens = min(tile_tokens, tokens - result.first_token);
    int most = gate == Gate::kNone ? kTileChannels : kPartChannels;
    result.first_output = channel_tile * most;
    result.first_channels[0] = channel_tile * kTileChannels;
    result.first_channels[1] = channel_tile * kTileChannels + kPartChannels;
    if (gate == Gate::kHalves) {
      if (const int lag = width & (kPartChannels - 1); lag != 0) {
        const bool second = channel_tile % 2 != 0;
        result.first_output = channel_tile / 2 * kPartChannels + (second ? kPartChannels - lag : 0);
        most = second ? lag : kPartChannels - lag;
      }
      result.first_channels[0] = result.first_output;
      result.first_channels[1] = result.first_output + width;
    }
    result.outputs = min(most, width - result.first_output);
    return result;
  }
};

}  // namespace tilewright::cuda
