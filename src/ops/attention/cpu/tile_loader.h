// Presents one tile of a paged cache to the multiplier, as panels.
//
// This is the only part of attention that knows about pages and layouts. It reads panels in place
// where it can, and otherwise gathers them into scratch. Memory outside the tile's keys may hold
// anything, so it is either not read or ends up only in scores that the softmax masks.
#pragma once

#include <array>

#include "cpu/multiply/multiplier.h"
#include "ops/attention/cpu/plan.h"

namespace tilewright::cpu {

/// One head of one request in one cache.
class CacheHead {
 public:
  CacheHead(const PagedCache& cache, const IntegerTable& page_table, const AttentionTask& task)
      : cache_(cache), page_table_(page_table), request_(task.request), head_(task.kv_head) {}

  [[nodiscard]] const PagedCache& cache() const { return cache_; }

  /// Consecutive keys in one page.
  struct Run {
    Range keys;
    int64_t offset;   ///< Of the first key, in its page.
    std::byte* page;  ///< This head's part of the page.
  };

  /// The run that starts `keys`.
  [[nodiscard]] Run first_run(Range keys) const {
    const int64_t offset = keys.begin % cache_.page_size;
    return {.keys = keys.within({0, keys.begin - offset + cache_.page_size}),
            .offset = offset,
            .page = cache_.row(page_table_(request_, keys.begin / cache_.page_size), head_, 0)};
  }

  template <class Visit>
  void for_each_run(Range keys, const Visit& visit) const {
    while (!keys.empty()) {
      const Run run = first_run(keys);
      visit(run);
      keys.begin = run.keys.end;
    }
  }

 private:
  const PagedCache& cache_;
  const IntegerTable& page_table_;
  int64_t request_;
  int64_t head_;
};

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
  /// gathering whole. Otherwise the time goes to memory, and each product prefetches the next.
  TileLoader(const PagedAttentionParams& params, const AttentionTask& task,
             const Multiplier& multiplier, bool shared, std::byte* scratch);

  /// Makes `keys`, which lie in one tile, current. `next_keys` will probably follow.
  void load(Range keys, Range next_keys);

  /// sums[row][key - columns.begin] = left[row] · key
  void multiply_keys(const Strip& strip, Range columns) const;

  /// sums[row] += Σ left[row][key - columns.begin] · value
  void multiply_values(const Strip& strip, Range columns) const;

 private:
  /// Consecutive keys whose values lie in one set of panels.
  struct Segment {
    Range keys;
    PanelRun panels;
  };

  void load_keys();
  void load_values();
  void gather_values(Range columns);
  void copy_value_panels(const PanelRun& target, int64_t origin, Range keys) const;
  void copy_value_rows(const PanelRun& target, int64_t origin, Range keys) const;
  void decode_tile();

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
  Range next_keys_;
  std::array<const std::byte*, kKeyTile / kPanelWidth> key_panels_;
  std::array<Segment, kKeyTile / kPanelWidth + 2> segments_;
  int segment_count_ = 0;
};

}  // namespace tilewright::cpu
