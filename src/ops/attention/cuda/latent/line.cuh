// Which tasks a block takes. They are laid end to end by their number of keys, and each team of
// blocks takes an equal stretch of that line.
#pragma once

#include "ops/attention/cuda/latent/layout.cuh"

namespace tilewright::cuda {

/// What a task's start and end cost, in tiles.
inline constexpr unsigned kLatentOverhead = 1;
inline constexpr unsigned kShortestStretch = 2;

TILEWRIGHT_INLINE unsigned tiles_in(Span keys) {
  return keys.empty() ? 0 : (keys.end - 1U) / kLatentKeys - keys.begin / unsigned{kLatentKeys} + 1;
}

/// A request, which takes `length` of the line for each team's worth of its rows.
struct LinePlace {
  DeviceRequest request;
  unsigned start;
  unsigned length;
};

/// By a whole warp. `requests` has the line's `total()`, and can `seek` ascending positions. Calls
/// `visit(task)`, and returns the task that has to be merged.
template <class Requests, class Visit>
TILEWRIGHT_DEVICE SplitTask walk_line(const LatentCall& call, Requests& requests,
                                      const Visit& visit) {
  const unsigned team = blockIdx.x / call.team_size;
  const int member = blockIdx.x % call.team_size;
  const unsigned total = requests.total();
  const unsigned stretch = max((total + call.teams.value() - 1) / call.teams, kShortestStretch);
  const unsigned begin = team * stretch;
  const unsigned end = min(begin + stretch, total);
  SplitTask split{};
#pragma unroll 1
  for (unsigned position = begin; position < end;) {
    const auto [request, start, length] = requests.seek(position);
    const unsigned index = (position - start) / length;
    position = start + (index + 1) * length;
    const RangeOf<unsigned> span = {position - length + kLatentOverhead, position};
    const RangeOf<unsigned> own = span.within({begin, end});
    const int first_row = static_cast<int>(index * call.team_size.value() + member) * kLatentRows;
    if (own.begin >= own.end || first_row >= request.rows) continue;

    const Span seen =
        call.batch.keys_seen_by(request, {first_row, min(first_row + kLatentRows, request.rows)});
    const auto key_at = [&](unsigned at) {
      // Rounding does no harm, as long as neighbouring teams round alike.
      const unsigned tiles = tiles_in(seen);
      const unsigned tile = __float2uint_rn(__fdividef(tiles, span.size()) * (at - span.begin));
      return (seen.begin & -kLatentKeys) +
             static_cast<int>(at == span.end ? tiles : min(tile, tiles)) * kLatentKeys;
    };
    const Span keys = seen.within({key_at(own.begin), key_at(own.end)});
    const unsigned first_team = span.begin / stretch;
    const auto parts = static_cast<int>((span.end - 1) / stretch - first_team + 1);
    if (parts > 1 && first_team == team) split = {request, first_row, parts};
    // Parts are numbered by the sum of two teams, so that no two tasks' meet.
    const int part = static_cast<int>(first_team + team) * call.team_size.value() + member;
    visit(LatentTask{request, first_row, keys, static_cast<int>(tiles_in(keys)),
                     parts > 1 ? part : LatentTask::kWhole});
  }
  return split;
}

}  // namespace tilewright::cuda
