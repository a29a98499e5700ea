// Which tiles of the product a block computes. Nothing else knows how they are shared out.
#pragma once

#include "ops/quantized_linear/cuda/product/segments.cuh"
#include "ops/quantized_linear/cuda/weights/stage.cuh"
#include "tilewright/activation.h"

namespace tilewright::cuda {

/// A tile has two parts of the weight, one for each group of consumers.
inline constexpr int kTileParts = 2;
inline constexpr int kTileChannels = kTileParts * kPartChannels;

struct alignas(kVectorBytes) Tile {
  RangeOf<int> stages;
  int tokens;  ///< 0 after a block's last tile.
  int matrix;
  /// The first channel that counts in each part. The part itself starts at a multiple of 64.
  int first_channels[kTileParts];
  int first_token;  ///< A row of x.
  int first_row;    ///< Of the product, before `RowMap` moves it.
  int first_output;
  int outputs;  ///< It can be 0 or less in the second block of a pair.

  [[nodiscard]] TILEWRIGHT_DEVICE int first_channel(int part) const {
    return part == 0 ? first_channels[0] : first_channels[1];
  }
  [[nodiscard]] TILEWRIGHT_DEVICE PartPlace place(int part) const {
    return {matrix, first_channel(part) & -kPartChannels};
  }
};

/// The blocks of a cluster either split one tile's inputs, or take neighbouring tiles and share x.
struct Schedule {
  /// With one matrix, blocks that run together stay within this many tokens, whose x then stays in
  /// L2. With segments they stay within one tile's.
  static constexpr int kBandTokens = 2048;

  int tokens;
  int width;
  Gate gate;
  int stages;
  int tile_tokens;
  int first_channel_tile;
  Divisor splits;
  int sharers;  ///< 1 or 2.
  Divisor token_tiles_in_band;
  Divisor token_tiles_in_last_band;
  Divisor tiles_in_band;
  int first_of_last_band;
  int count;  ///< Of tiles, times `splits`. With segments there may be fewer.
  Divisor rows_per_token;

  /// If a gate's halves do not meet between two parts, each part of the first half pairs with two
  /// of the second, in a tile each.
  static int64_t channel_tiles(int64_t width, Gate gate) {
    if (gate != Gate::kHalves)
      return ceil_div(gate == Gate::kNone ? width : 2 * width, kTileChannels);
    return ceil_div(width, kPartChannels) * (width % kPartChannels == 0 ? 1 : 2);
  }

  /// By a whole warp.
  [[nodiscard]] TILEWRIGHT_DEVICE Tile tile(unsigned index, SegmentWalk& walk) const {
    if (index >= count) return {};
    const int split = index % splits;
    const int shift = sharers - 1;
    const int number = index / splits >> shift;
    const int in_band = number % tiles_in_band;
    const Divisor& band =
        number < first_of_last_band ? token_tiles_in_band : token_tiles_in_last_band;
    const int token_tile = number / tiles_in_band * token_tiles_in_band.value() + in_band % band;
    const int channel_tile =
        first_channel_tile + (in_band / band << shift) + static_cast<int>(index & shift);

    const int first = token_tile * tile_tokens;
    const RowTile rows =
        walk ? walk.tile(token_tile) : RowTile{first, min(tile_tokens, tokens - first)};
    Tile result{.stages = {stages * split / splits, stages * (split + 1) / splits},
                .tokens = rows.count,
                .matrix = rows.matrix,
                .first_token = rows.first / rows_per_token,
                .first_row = rows.first};
    place_channels(channel_tile, result);
    return result;
  }

 private:
  TILEWRIGHT_DEVICE void place_channels(int channel_tile, Tile& tile) const {
    int most = gate == Gate::kNone ? kTileChannels : kPartChannels;
    tile.first_output = channel_tile * most;
    tile.first_channels[0] = channel_tile * kTileChannels;
    tile.first_channels[1] = channel_tile * kTileChannels + kPartChannels;
    if (gate == Gate::kHalves) {
      if (const int lag = width & (kPartChannels - 1); lag != 0) {
        const bool second = channel_tile % 2 != 0;
        tile.first_output = channel_tile / 2 * kPartChannels + (second ? kPartChannels - lag : 0);
        most = second ? lag : kPartChannels - lag;
      }
      tile.first_channels[0] = tile.first_output;
      tile.first_channels[1] = tile.first_output + width;
    }
    tile.outputs = min(most, width - tile.first_output);
  }
};

/// How the one warp that follows the schedule tells the block's other warps.
class TileQueue {
 public:
  TILEWRIGHT_DEVICE void initialize(int reading_warps) { ring_.initialize(1, reading_warps); }

  TILEWRIGHT_DEVICE void push(unsigned item, const Tile& tile) {
    ring_.wait_for_room(item);
    if (lane_index() == 0) slot(item) = tile;
    ring_.filled(item).arrive();
  }

  /// Calls `visit(tile, stored)`, with a copy that loops can branch on, and the original, which
  /// takes no registers.
  template <class Visit>
  TILEWRIGHT_DEVICE void for_each(const Visit& visit) {
#pragma unroll 1
    for (unsigned item = 0;; ++item) {
      ring_.wait_for(item);
      const Tile& stored = slot(item);
      Tile tile = stored;
      tile.stages = {from_lane(tile.stages.begin, 0), from_lane(tile.stages.end, 0)};
      tile.tokens = from_lane(tile.tokens, 0);
      if (tile.tokens == 0) return;
      visit(tile, stored);
      ring_.release(item);
    }
  }

 private:
  static constexpr int kSlots = 4;

  TILEWRIGHT_DEVICE Tile& slot(unsigned item) {
    return reinterpret_cast<Tile&>(tiles_[item % kSlots]);
  }

  Chunk<std::byte, sizeof(Tile)> tiles_[kSlots];  // Shared memory takes no initialisers.
  Ring<kSlots> ring_;
};

}  // namespace tilewright::cuda
