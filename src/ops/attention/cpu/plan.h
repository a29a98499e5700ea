// Cuts a batch of attention requests into tasks.
//
// A row is one query token in one query head. The heads that share a cache head form consecutive
// rows, so one pass over the cache serves them all. A request with few rows also has its keys cut
// into splits, whose partial results are merged in order. Where the splits fall depends on that
// request alone, and nothing else here can change a bit of the result.
#pragma once

#include <span>

#include "core/workspace.h"
#include "cpu/multiply/multiplier.h"
#include "ops/attention/cpu/call.h"

namespace tilewright::cpu {

/// Keys are visited in tiles that start at multiples of this.
inline constexpr int64_t kKeyTile = 256;
/// Enough to make gathering a key tile a small cost. One token's heads may still be more.
inline constexpr int64_t kMaxTaskRows = 256;

struct AttentionTask {
  int64_t request;
  int64_t kv_head;
  Range heads;  ///< Query heads, which all read `kv_head`.
  Range tokens;
  int64_t split_length;  ///< Split s covers the keys from s times this.
  Range splits;          ///< The ones that this task runs.
  Range all_splits;      ///< The ones that these tokens need.
  /// If other tasks share these splits: where the partial rows start, and how many are to come.
  int64_t first_partial;
  int64_t* pending_splits;
  int64_t cost;

  [[nodiscard]] int64_t rows() const { return tokens.size() * heads.size(); }

  /// For each split. A multiplier's tiles may write past the last row, if there are several.
  [[nodiscard]] int64_t partial_rows() const {
    return rows() < kRowPadding ? rows() : round_up(rows(), kRowPadding);
  }
};

struct AttentionPlan {
  std::span<const AttentionTask> tasks;  ///< Costliest first.
  int workers;
  int64_t max_rows;      ///< In any one task.
  int64_t partial_rows;  ///< Over all tasks and splits.
};

/// `strip_rows` is how many rows the kernel takes through a key tile together.
AttentionPlan plan_attention(const AttentionCall& call, int64_t strip_rows, Workspace& workspace);

}  // namespace tilewright::cpu
