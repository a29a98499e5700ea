// The loader for paged caches of keys and values.
//
// It reads panels in place where the layout has them, and otherwise gathers them into scratch.
#pragma once

#include <array>

#include "ops/attention/cpu/lookahead.h"
#include "ops/attention/cpu/strip.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class TileLoader {
 public:
  static constexpr int64_t kTileKeys = kKeyTile;

  static int64_t strip_rows(const Multiplier& multiplier) { return short_strip_rows(multiplier); }
  static int64_t scratch_bytes(const AttentionCall& call, const Multiplier& multiplier);

  TileLoader(const AttentionCall& call, const AttentionTask& task, const Multiplier& multiplier,
             std::byte* scratch);

  Range load(Range keys, Range next_keys);
  void multiply_keys(const Strip& strip, Range columns);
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
  void copy_value_pages(const PanelRun& target, int64_t origin, Range keys);
  void decode_tile();
  void multiply_segment(const Strip& strip, Range columns, const Segment& segment);
  /// Products take values in multiples of this many keys.
  [[nodiscard]] int64_t value_step() const;
  const std::byte*& key_panel_of(int64_t key) {
    return key_panels_[(key - columns_.begin) / kPanelWidth];
  }

  CacheHead key_head_;
  CacheHead value_head_;
  const Multiplier& stored_;
  // Whether several strips read each tile, which makes it worth decoding once and gathering whole.
  // Otherwise the time goes to memory: each piece is used as soon as it is gathered, while it is
  // in L1, and each step prefetches a later one.
  bool shared_;
  const Multiplier& active_;  // `stored_`, or the one for its decoded form.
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
