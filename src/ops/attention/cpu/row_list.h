// Where the rows of a tile's keys are, when they may be anywhere.
#pragma once

#include <array>

#include "ops/attention/cpu/plan.h"

namespace tilewright::cpu {

/// Two tiles of 1 KB rows, this one and the next, leave most of L2 to the queries and sums.
inline constexpr int64_t kListedKeys = 128;

/// Key k is at index k % kListedKeys.
struct RowList {
  using Addresses = std::array<const std::byte*, kListedKeys>;

  /// Finds the rows of `wanted`, which lie in one tile.
  void find(const AttentionCall& call, const AttentionTask& task, Range wanted);

  [[nodiscard]] Range indices() const {
    return {keys.begin % kListedKeys, keys.begin % kListedKeys + keys.size()};
  }

  Range asked;
  Range keys;  ///< Fewer than were asked for if some are skipped: the others move up.
  Addresses key_rows;
  Addresses value_rows;
  Addresses side_rows;  ///< A separate rope, or a packed token's scales.
};

}  // namespace tilewright::cpu
