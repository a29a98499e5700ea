// The latent kernel's tiles, tasks and shared memory.
//
// All heads share a key of up to 576 channels, whose first 512 are also the value. 64 rows of
// queries and two tiles of 64 keys fill shared memory, and a row's sums fill the registers of two
// groups of warps, so each group sums half of the channels.
#pragma once

#include "cuda/wgmma.cuh"
#include "ops/attention/cuda/boxes.cuh"
#include "ops/attention/cuda/partial_row.cuh"

namespace tilewright::cuda {

inline constexpr int kLatentRows = kGroupRows;
inline constexpr int kLatentKeys = 64;
inline constexpr int kHalfChannels = 256;
inline constexpr int kLatentValues = 2 * kHalfChannels;
inline constexpr int kLatentChannels = kLatentValues + kSlabBytes / 2;
inline constexpr int kLatentThreads = 3 * kGroupThreads;

/// Queries or keys. The parts of a key are filled and released one by one.
struct LatentTile {
  static constexpr int kParts = 3;
  static constexpr int kRest = 2;  ///< The part after the halves.
  using Half = SwizzledTile<kLatentKeys, 2 * kHalfChannels>;
  using Rest = SwizzledTile<kLatentKeys, kSlabBytes>;

  Half halves[2];
  Rest rest;

  TILEWRIGHT_DEVICE uint4& at(unsigned row, unsigned vector) {
    return reinterpret_cast<SwizzledTile<kLatentKeys, 2 * kLatentChannels>*>(this)->at(row, vector);
  }
};

using LatentRow = PartialRow<kLatentValues>;

/// 64 rows of a request, against some of its keys.
struct LatentTask {
  static constexpr int kEnd = -1;
  static constexpr int kWhole = -1;

  DeviceRequest request;
  int first_row;
  Span keys;  ///< They start at a multiple of a tile, or at the first that a row sees.
  int tiles;  ///< Or `kEnd`.
  int part;   ///< Where its rows go among the partial ones, or `kWhole`.

  [[nodiscard]] TILEWRIGHT_DEVICE int first_key() const { return keys.begin & -kLatentKeys; }
};

/// The task that a block began and others went on with.
struct SplitTask {
  DeviceRequest request;
  int first_row;
  int parts;  ///< 0 if there is none.
};

struct LatentCall {
  CacheMaps maps;
  AttentionBatch batch;
  /// Neighbouring blocks take the rows of a task side by side, so that its keys meet in L2.
  Divisor team_size;
  Divisor teams;
  int unit_bits;         ///< log₂ of the tiles in a unit of length.
  unsigned same_length;  ///< Of every task, if requests are tokens with selected keys.
  int part_rows;         ///< The most rows that a block has.
  bool has_rest;         ///< Whether keys are wider than the two halves.
  bool values_apart;     ///< Whether values take a tile of their own.
  bool has_plain_out;    ///< Whether `out` has the query's dtype, and aligned pairs.
  HeadRows query_rope;
  int rope_width;
  HeadRows sinkless_log_sum;  ///< In place of the batch's `log_sum_exp`.
  LatentRow* partials;        ///< `part_rows` for each of twice as many parts as there are blocks.
  SplitTask* splits;          ///< One for each block.

  /// As `finish_row`.
  [[nodiscard]] TILEWRIGHT_DEVICE float finish(const QueryRow& row, const SoftmaxState& total,
                                               bool leads) const {
    if (sinkless_log_sum.data != nullptr && leads && row.live) {
      *reinterpret_cast<float*>(sinkless_log_sum.at(row.token, row.head)) =
          total.weight == 0 ? kInfinity : (total.reference + __log2f(total.weight)) / kLog2E;
    }
    return finish_row(batch.params, row, total, leads);
  }
};

struct LatentShared {
  LatentTile queries;
  LatentTile keys[2];
  /// What the first group hands to the second: weights, and each thread's factors for its twin.
  SwizzledTile<kLatentRows, 2 * kLatentKeys> weights;
  float2 factors[kGroupThreads];
  LatentTask tasks[2];  ///< Consumers still read one while the next is written.
  /// A bit for each key of a tile that no row sees, from each loading warp.
  alignas(8) std::uint16_t skipped[2][kGroupWarps];
  Ring<1> task_ring;
  Ring<1> weight_ring;
  Ring<2> key_rings[LatentTile::kParts];
};

}  // namespace tilewright::cuda
