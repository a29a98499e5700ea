// What a product's kernel is given, and how it lays out shared memory.
#pragma once

#include "ops/quantized_linear/cuda/product/schedule.cuh"
#include "ops/quantized_linear/params.h"

namespace tilewright::cuda {

inline constexpr int kConsumerWarps = kTileParts * kGroupWarps;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarp;
inline constexpr int kProductThreads = kGroupThreads + kConsumerThreads;
inline constexpr int kConsumerBarrier = 1;
inline constexpr int kFirstPartBarrier = 2;

inline constexpr int kMostSlots = 16;
inline constexpr int64_t kMostRows = int64_t{1} << 30;

/// A batch is four products, which together are one slab of x deep.
inline constexpr int kBatchSteps = kSlabBytes / kDepthBytes;
using Fragments = unsigned[4 * kBatchSteps];

/// Few tokens leave room for two blocks on a multiprocessor, so the next kernel can start early.
constexpr int blocks_together(int tokens) { return tokens <= 32 ? 2 : 1; }

/// The slabs in a slot of x: `most`, unless that would leave too few slots.
constexpr int slabs_in_slot(int tokens, int most) { return tokens <= 64 ? most : 1; }

/// Large tiles come in this many bands of tokens, so that a short one can skip the last.
constexpr int bands_in_tile(int tokens) { return tokens <= 64 ? 1 : 4; }

inline constexpr int kMiddleCode = 128;

/// Rows of int8 or e4m3 are 8-bit operands as they are.
TILEWRIGHT_INLINE bool is_operand(const WeightView& weight) {
  return (weight.format == WeightFormat::kRows || weight.format == WeightFormat::kPacked) &&
         (weight.code == WeightCode::kInt8 || weight.code == WeightCode::kE4M3);
}

/// A part's batch of decoded weights, on its way from runs to fragments.
using Patch = SwizzledTile<kPartChannels, kSlabBytes>;

/// Sums on their way out. The padding keeps a fragment's four tokens in different banks.
inline constexpr int kChunkTokens = 16;
template <class Sum>
using SumChunk = Sum[kChunkTokens][kTileChannels + 4];
/// Twice as many, once they have been rounded.
using ResultChunk = std::uint16_t[2 * kChunkTokens][kTileChannels + 8];

/// result = (sum · scale - token zero · loss) · token scale + bias, for each column of a chunk.
template <int kTokens>
struct alignas(kVectorBytes) TileTerms {
  float scales[kTileChannels];
  float biases[kTileChannels];
  unsigned losses[kTileChannels];  ///< The bits of `weight_sums`.
  float token_scales[kTokens];
  int token_zeros[kTokens];
  int token_rows[kTokens];       ///< Of `out`.
  float token_weights[kTokens];  ///< For after the activation.
};

/// A large tile takes long enough to fetch its terms in the meantime.
constexpr int terms_slots(int tokens) { return tokens <= 64 ? 2 : 1; }
constexpr int terms_bytes(int tokens) { return 4 * (3 * kTileChannels + 4 * tokens); }

struct ProductShared {
  TileQueue tiles;
  CursorRing<kMostSlots> x_ring;
  CursorRing<kMostSlots> stage_ring;
  CursorRing<2> terms_ring;
  StagedPart parts[kMostSlots][kTileParts];
};

/// Where a token's scale is in a row of `x_scales`: a lane finds four of its own in one vector.
TILEWRIGHT_DEVICE int x_scale_place(int token) {
  return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

/// Offsets in dynamic shared memory, which starts with the weight's lookup table.
struct ProductMemory {
  int patches;
  int x;
  int stages;
  int x_scales;  ///< For each slot, a row of tokens for each of its `periods`.
  int chunks;    ///< If a block has just one tile, they take the place of its rings.
  int terms;     ///< `TileTerms`.
  int periods;
  int x_slots;
  int stage_slots;
  int bytes;
};

/// What becomes of each row of a product.
struct RowMap {
  const int* routes = nullptr;  ///< Each row's, counted from `first_route`. By default its number.
  int first_route = 0;
  bool scatters = false;     ///< Whether its route is its row of `out`.
  Rows weights;              ///< One float for each route.
  bool weighs_sums = false;  ///< Whether those come before the bias, and not after the activation.

  [[nodiscard]] TILEWRIGHT_DEVICE int route_of(int row) const {
    return first_route + (routes == nullptr ? row : routes[row]);
  }
};

struct ProductCall {
  CUtensorMap x_map;
  StagedWeight weight;
  Schedule schedule;
  Segments segments;
  RowMap rows;
  Divisor weight_stages;  ///< The schedule has them once for each term of an f32 x.
  ProductMemory memory;
  Epilogue epilogue;
  RowScales x_scales;
  Divisor x_group_size;
  Integers x_zeros;
  List weight_sums;
  float product_scale;
  float unit;  ///< Of the codes, if the sums do not have it yet.

  /// Of an 8-bit x: the inputs after which partial sums are scaled and added up in f32.
  int period;
  int reader;         ///< For a 16-bit x: an index into `DirectReaders`.
  bool is_read_once;  ///< The weight, which then need not stay in L2.
  /// Whether `out`, and any residual, have one dtype and aligned, evenly spaced rows.
  bool has_plain_rows;
  bool is_linear;     ///< Whether nothing but the residual follows the terms.
  bool rounds_first;  ///< Whether results are linear 16-bit ones, with nothing to add or subtract.
  std::byte* plain_out;
  const std::byte* plain_residual;
  int out_stride;
  int residual_stride;
};

}  // namespace tilewright::cuda
