#include "ops/grouped_linear/cuda/rounds.cuh"

#include "ops/routing/cuda/routing.cuh"

namespace tilewright::cuda {
namespace {

/// Each round reads the weights again, so it should give a few hundred experts whole tiles.
constexpr int64_t kRoundBytes = 480 << 20;
constexpr int64_t kFewRows = 8;  // Their tiles run side by side, even if they share a matrix.
constexpr int64_t kMostUnsorted = 256;

bool is_worth_sorting(const GroupsView& groups, int64_t rows) {
  const bool rarely_shared = rows == groups.rows_per_token || 4 * rows <= groups.matrices;
  return rows > (rarely_shared ? kMostUnsorted : kFewRows);
}

}  // namespace

Rounds::Rounds(const GroupsView& groups, int64_t rows, const GroupRules& rules, int64_t first_id)
    : groups_(groups),
      rules_(rules),
      rows_(rows),
      round_rows_(std::max<int64_t>(rows, 1)),
      ids_{std::max<int64_t>(first_id, 0), std::max<int64_t>(first_id, 0) + groups.matrices},
      skips_others_(first_id >= 0),
      sorts_(!groups.has_segments && groups.matrices > 0 && is_worth_sorting(groups, rows)) {
  if (std::max({rows, groups.ends.count(), groups.counts.count()}) > kMostRows) {
    throw ValueError("too many rows for a GPU");
  }
}

int64_t Rounds::reserve(ScratchLayout& layout, int64_t row_bytes) {
  if (!sorts_) return rows_;
  const int64_t tokens = rows_ / groups_.rows_per_token;
  const int64_t rounds = ceil_div(rows_ * (row_bytes + 2 * size_of(DType::kInt32)), kRoundBytes);
  round_rows_ = ceil_div(tokens, rounds) * groups_.rows_per_token;
  const auto add_ints = [&](int64_t count) { return layout.add(count * size_of(DType::kInt32)); };
  order_ = add_ints(round_rows_);
  positions_ = add_ints(round_rows_);
  ends_ = add_ints(groups_.matrices);
  sorting_ = add_ints(sort_scratch_count(round_rows_, groups_.matrices));
  return round_rows_;
}

Grouping Rounds::start(int64_t round, std::byte* scratch, cudaStream_t stream) const {
  const Range routes = Range{round * round_rows_, (round + 1) * round_rows_}.within({0, rows_});
  const int64_t segments =
      groups_.has_segments ? groups_.ends.count() + groups_.counts.count() : rows_;
  Grouping grouping{.rows = routes.size(),
                    .segments = {.count = static_cast<int>(segments),
                                 .rows = static_cast<int>(routes.size()),
                                 .ends = groups_.ends,
                                 .counts = groups_.counts,
                                 .starts = groups_.starts,
                                 .ids = groups_.ids,
                                 .stops_at_empty = groups_.stops_at_empty,
                                 .skips_others = skips_others_,
                                 .matrices = ids_,
                                 .in_rows = Guard(rules_.segments),
                                 .in_matrices = Guard(rules_.ids)},
                    .map = {.first_route = static_cast<int>(routes.begin), .scatters = true},
                    .route_ids = groups_.has_segments ? IntegerGrid{} : groups_.ids,
                    .gathers = true,
                    .first_token = routes.begin / groups_.rows_per_token,
                    .rows_per_token = groups_.rows_per_token,
                    .order_rule = rules_.order,
                    .groups_rule = rules_.groups};
  if (!sorts_) return grouping;

  const auto ints = [&](int64_t offset) { return reinterpret_cast<int*>(scratch + offset); };
  const SortRoutesParams sort =
      plain_sort({groups_.ids, routes, ids_}, ints(order_), ints(positions_), ints(ends_),
                 skips_others_ ? nullptr : rules_.ids);
  sort_routes(sort, ints(sorting_), stream);
  grouping.segments.count = static_cast<int>(groups_.matrices);
  grouping.segments.ends = sort.ends;
  grouping.segments.ids = {};
  grouping.map.routes = ints(order_);
  grouping.sorted_rows = ints(ends_) + groups_.matrices - 1;
  return grouping;
}

}  // namespace tilewright::cuda
