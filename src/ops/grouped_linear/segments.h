// Walks the segments of rows that a `GroupsView` in host memory describes.
#pragma once

#include "ops/grouped_linear/params.h"

namespace tilewright {

/// Calls `visit(segment, matrix, rows)`. The matrix may be negative.
template <class Visit>
void for_each_segment(const GroupsView& groups, const Visit& visit) {
  int64_t end = 0;
  for (int64_t segment = 0; segment < groups.ends.count() + groups.counts.count(); ++segment) {
    const int64_t begin = groups.starts ? groups.starts[segment] : end;
    // Checks call this too, on any values, so the sum wraps.
    end = groups.ends
              ? groups.ends[segment]
              : static_cast<int64_t>(static_cast<std::uint64_t>(begin) + groups.counts[segment]);
    if (groups.stops_at_empty && groups.counts[segment] <= 0) return;
    visit(segment, groups.ids ? groups.ids[segment] : segment, Range{begin, end});
  }
}

}  // namespace tilewright
