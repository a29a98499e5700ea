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

inline constexpr int kMostTokens = 256;
inline constexpr int kMostSlots = 16;

/// A batch is four products, which together are one slab of x deep.
inline constexpr int kBatchSteps = kSlabBytes / kDepthBytes;
using Fragments = unsigned[4 * kBatchSteps];

/// Few tokens leave room for two blocks on a multiprocessor, so the next kernel can start early.
constexpr int blocks_together(int tokens) { return tokens <= 32 ? 2 : 1; }

/// The slabs in a slot of x: `most`, unless that would leave too few slots.
constexpr int slabs_in_slot(int tokens, int most) { return tokens <= 64 ? most : 1; }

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

/// result = (sum · scale - token zero · loss) · token scale + bias, for each column of a chunk.
struct alignas(kVectorBytes) TileTerms {
  float scales[kTileChannels];
  float biases[kTileChannels];
  unsigned losses[kTileChannels];  ///< The bits of `weight_sums`.
  float token_scales[kMostTokens];
  int token_zeros[kMostTokens];
};

struct ProductShared {
  CursorRing<kMostSlots> x_ring;
  CursorRing<kMostSlots> stage_ring;
  Ring<2> terms_ring;
  StagedPart parts[kMostSlots][kTileParts];
  TileTerms terms[2];
  unsigned touched;  ///< For `touch_parameters`.
};

/// Offsets in dynamic shared memory, which starts with the weight's lookup table.
struct ProductMemory {
  int patches;
  int x;
  int stages;
  int x_scales;  ///< `kBatchSteps` rows of tokens for each slot.
  int chunks;    ///< If a block has just one tile, they take the place of its rings.
  int x_slots;
  int stage_slots;
  int bytes;
};

struct ProductCall {
  CUtensorMap x_map;
  StagedWeight weight;
  DenseSchedule schedule;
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
  /// Whether results need only their terms, and are 16-bit with aligned rows `out_stride` apart.
  bool is_plain;
  std::byte* plain_out;
  int64_t out_stride;
};

}  // namespace tilewright::cuda
