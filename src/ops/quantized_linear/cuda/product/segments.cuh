// The runs of rows that share a matrix. Only the GPU can read them, so it cuts them into tiles.
#pragma once

#include "core/views.h"
#include "cuda/guard.cuh"
#include "cuda/warp.cuh"

namespace tilewright::cuda {

/// Each has an element of `ends` or of `counts`, or else is one row.
struct Segments {
  int count = 0;  ///< 0 in a product with one matrix.
  int rows = 0;
  Integers ends;
  Integers counts;
  Integers starts;
  IntegerGrid ids;  ///< Absent, a segment's number is its id.
  bool stops_at_empty = false;
  bool skips_others = false;  ///< Whether ids past `matrices` are in order.
  Range matrices;             ///< Their ids.
  Guard in_rows;
  Guard in_matrices;
};

struct RowTile {
  int first;
  int count;  ///< 0 if there is no such tile.
  int matrix;
};

/// A warp's way through the segments, 32 at a time.
class SegmentWalk {
 public:
  TILEWRIGHT_DEVICE SegmentWalk(const Segments& segments, int tile_rows)
      : segments_(segments), tile_rows_(tile_rows), end_(segments.count) {}

  TILEWRIGHT_DEVICE explicit operator bool() const { return segments_.count > 0; }

  /// `index` counts the tiles of all segments, and never falls from one call to the next.
  TILEWRIGHT_DEVICE RowTile tile(int index) {
    while (index >= from_lane(tiles_end_, kWarp - 1)) {
      if (next_ >= end_) return {};
      load_next();
    }
    const int lane = first_lane_where(index < tiles_end_);
    const int skipped = (index - tiles_end_ + tiles_of(own_.count)) * tile_rows_;
    return {from_lane(own_.first + skipped, lane),
            from_lane(min(own_.count - skipped, tile_rows_), lane), from_lane(own_.matrix, lane)};
  }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE int tiles_of(unsigned rows) const {
    return static_cast<int>((rows + tile_rows_ - 1) / tile_rows_);
  }

  TILEWRIGHT_DEVICE void load_next() {
    const int index = min(next_ + lane_index(), end_ - 1);
    const int64_t id = segments_.ids ? segments_.ids[index] : segments_.matrices.begin + index;
    int64_t first = index;
    int64_t count = 1;
    if (segments_.ends) {
      first = index == 0 ? 0 : segments_.ends.narrowed(index - 1);
      count = segments_.ends.narrowed(index) - first;
    } else if (segments_.counts) {
      count = segments_.counts.narrowed(index);
      const int empty = segments_.stops_at_empty ? first_lane_where(count <= 0) : -1;
      if (empty >= 0) end_ = min(end_, next_ + empty);
      const int64_t last = rows_before_ + running_sum(count);
      rows_before_ = from_lane(last, kWarp - 1);
      first = segments_.starts ? segments_.starts.narrowed(index) : last - count;
    }
    const Range& matrices = segments_.matrices;
    const bool is_used =
        next_ + lane_index() < end_ &&
        segments_.in_rows.holds(first >= 0 && count >= 0 && first + count <= segments_.rows,
                                count < 0 ? count : first + count) &&
        segments_.in_matrices.holds(segments_.skips_others || id < matrices.end, id) &&
        matrices.contains(id);
    own_ = {static_cast<int>(first), is_used ? static_cast<int>(count) : 0,
            static_cast<int>(id - matrices.begin)};
    tiles_end_ = from_lane(tiles_end_, kWarp - 1) + running_sum(tiles_of(own_.count));
    next_ += kWarp;
  }

  const Segments& segments_;
  int tile_rows_;
  int end_;
  int next_ = 0;
  int64_t rows_before_ = 0;
  RowTile own_{};      ///< The lane's whole segment.
  int tiles_end_ = 0;  ///< The tiles up to its end.
};

}  // namespace tilewright::cuda
