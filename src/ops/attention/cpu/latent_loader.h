// The loader for wide rows that many heads share: latent attention's, and any that are selected.
//
// A tile of them is several times L1. So it is gathered in pieces that do fit, of some keys and
// some channels, and all of a task's rows go through a piece before the next is gathered. The
// products meanwhile fetch the next tile into L2, from where both keys and values are gathered.
#pragma once

#include "ops/attention/cpu/row_list.h"
#include "ops/attention/cpu/strip.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class LatentLoader {
 public:
  static constexpr int64_t kTileKeys = kListedKeys;

  static int64_t strip_rows(const Multiplier& /*multiplier*/) { return kMaxTaskRows; }
  static int64_t scratch_bytes(const AttentionCall& call, const Multiplier& multiplier);

  LatentLoader(const AttentionCall& call, const AttentionTask& task, const Multiplier& multiplier,
               std::byte* scratch);

  Range load(Range keys, Range next_keys);
  void multiply_keys(const Strip& strip, Range columns);
  void multiply_values(const Strip& strip, Range columns);

 private:
  void unpack();
  void multiply_channels(const Strip& strip, Range columns, const RowList::Addresses& rows,
                         int64_t width, bool accumulate);
  void multiply_piece(const Strip& strip, int64_t panel_count, int64_t depth, bool accumulate);
  /// Prefetches what lies apart from the next key's row, and returns that row.
  const std::byte* take_upcoming();
  void prefetch_keys(int64_t count);

  const AttentionCall& call_;
  const AttentionTask& task_;
  const Multiplier& multiplier_;
  int64_t element_bytes_;
  int64_t side_bytes_;
  int64_t keys_per_piece_;  // How many of the next tile's each piece fetches.
  std::byte* piece_;
  std::byte* zeros_;  // The row of a column that has no key.
  std::byte* unpacked_;

  RowList current_;
  RowList next_;
  Range unfetched_;  // Indices of `next_`.
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
