// Presents one tile of a paged cache to the multiplier, as panels.
//
// This is the only part of attention that knows about pages and layouts. It reads panels in place
// where it can, and otherwise gathers them into scratch. Memory outside the tile's keys may hold
// anything, so it is either not read or ends up only in scores that the softmax masks.
#pragma once

#include <array>

#include "cpu/multiply/multiplier.h"
#include "ops/attention/cpu/lookahead.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Rows on the left of a product, and where their sums go.
struct Strip {
  const std::byte* left;
  int64_t left_stride;
  int64_t rows;
  float* sums;
  int64_t sums_stride;
};

class TileLoader {
 public:
  /// A tile's columns, and the ranges that strips ask for, are rounded out to multiples of this.
  static constexpr int64_t kColumnStep = kDepthPadding;

  static int64_t scratch_bytes(const PagedAttentionParams& params, const Multiplier& multiplier);

  /// With `shared`, several strips will read each tile, which makes it worth decoding once and
  /// gathering whole. Otherwise the time goes to memory: each piece is used as soon as it is
  /// gathered, while it is in L1, and each step prefetches a later one.
  TileLoader(const PagedAttentionParams& params, const AttentionTask& task,
             const Multiplier& multiplier, bool shared, std::byte* scratch);

  /// Makes `keys`, which lie in one tile, current. `next_keys` will probably follow.
  void load(Range keys, Range next_keys);

  /// sums[row][key - columns.begin] = left[row] · key
  void multiply_keys(const Strip& strip, Range columns);

  /// sums[row] += Σ left[row][key - columns.begin] · value
  void multiply_values(const Strip& strip, Range columns);

 private:
  /// Consecutive keys whose values lie in one set of panels.
  struct Segment {
    Range keys;
    PanelRun panels;
  };

  void start_lookahead(Range next_keys, bool first_tile);
  void find_key_panels(Range keys);
  Segment gather_values(Range columns);
  void copy_value_panels(const PanelRun& target, int64_t origin, Range keys) const;
  void copy_value_rows(const PanelRun& target, int64_t origin, Range keys);
  void decode_tile();
  void multiply_segment(const Strip& strip, Range columns, const Segment& segment);
  /// Products take values in multiples of this many keys.
  [[nodiscard]] int64_t value_step() const { return std::max<int64_t>(stored_.tile_depth, 2); }
  const std::byte*& key_panel_of(int64_t key) {
    return key_panels_[(key - columns_.begin) / kPanelWidth];
  }

  CacheHead key_head_;
  CacheHead value_head_;
  const Multiplier& stored_;
  const Multiplier& active_;  // `stored_`, or the one for its decoded form.
  bool shared_;
  int64_t key_depth_;
  int64_t value_panel_count_;

  const std::byte** value_pointers_;  // The panels of one product, then their upcoming bytes.
  std::byte* key_scratch_;
  std::byte* value_scratch_;
  std::byte* decoded_scratch_;

  Range keys_;
  Range columns_;
  Lookahead lookahead_;
  std::array<const std::byte*, kKeyTile / kPanelWidth> key_panels_{};
  Segment shared_values_{};
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
