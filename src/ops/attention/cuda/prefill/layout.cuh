// The prefill kernel's tile sizes and shared memory.
#pragma once

#include "cuda/wgmma.cuh"
#include "ops/attention/cuda/boxes.cuh"

namespace tilewright::cuda {

inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerWarps = kConsumerGroups * kGroupWarps;
inline constexpr int kPrefillThreads = (1 + kConsumerGroups) * kGroupThreads;
inline constexpr int kTaskRows = kConsumerGroups * kGroupRows;

/// The block's numbered barriers.
inline constexpr int kProducerBarrier = 1;
inline constexpr int kFirstTurnBarrier = 2;

struct PrefillCall {
  CacheMaps maps;
  AttentionBatch batch;
  unsigned* counters;  ///< Of tasks taken, and of blocks that have finished.
};

/// 128 rows of one cache head, against all the keys that they see.
struct PrefillTask {
  DeviceRequest request;
  int kv_head;
  int first_row;
  int first_key;  ///< Of the first tile.
  /// The keys to load: those that the rows see, out to whole boxes where the request has them.
  Span needed;
  int tiles;  ///< Of keys. 0 ends the kernel.

  [[nodiscard]] TILEWRIGHT_DEVICE CacheHead head(const PrefillCall& call) const {
    return {call.batch, call.maps, request, needed, static_cast<unsigned>(kv_head)};
  }
};

template <class OperandType, int kHeadWidth>
struct PrefillLayout {
  using Operand = OperandType;
  static constexpr int kWidth = kHeadWidth;
  static constexpr bool kFloat8 = Float8<Operand>;
  static constexpr int kRowBytes = kWidth * sizeof(Operand);
  /// A consumer's registers hold half of this many scores, and half of `kWidth` sums.
  static constexpr int kKeys = kWidth > 128 ? 64 : 128;
  static constexpr int kQuerySlots = kWidth > 128 ? 1 : 2;
  static constexpr int kSlots = 2;
  /// For each thread. A block starts with 168 each, and the producers' rest is 504 - 2 × this.
  static constexpr int kConsumerRegisters = kFloat8 ? 208 : 216 + kWidth / 256 * 8;

  using QueryTile = SwizzledTile<kTaskRows, kRowBytes>;
  using KeyTile = SwizzledTile<kKeys, kRowBytes>;
  using RawTile = SwizzledTile<kKeys, kWidth>;
  static_assert(!kFloat8 || kKeys == kWidth, "transposed values use the same tile");

  struct Shared {
    QueryTile queries[kQuerySlots];
    KeyTile keys[kSlots];
    KeyTile values[kSlots];
    /// fp8 as the cache has it, before it is widened or transposed.
    RawTile raw[2];
    /// Each consumer thread's sums over earlier tiles.
    Chunk<float, 4> totals[kFloat8 ? kWidth / 8 : 1][kFloat8 ? kConsumerWarps * kWarp : 1];
    PrefillTask tasks[2];  ///< The producers still read one while they write the next.
    Ring<kQuerySlots> task_ring;
    Ring<kSlots> key_ring;
    Ring<kSlots> value_ring;
    Barrier raw_arrived[2][kGroupWarps];
    unsigned next_task;
  };
};

}  // namespace tilewright::cuda
