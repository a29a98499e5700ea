#include "ops/grouped_linear/cpu/row_groups.h"

#include "ops/linear/cpu/blocking.h"
#include "ops/routing/cpu/sort.h"
#include "tilewright/runtime.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kTasksPerWorker = 4;

/// Narrow matrices have few tasks, so that their rows must be shared out too.
int64_t row_limit(int64_t rows, int64_t channels) {
  const int64_t fair =
      rows * ceil_div(channels, Blocking::kTileChannels) / (thread_count() * kTasksPerWorker);
  return std::clamp(round_up(fair, kRowPadding), kRowPadding, RowGroupList::kMaxRows);
}

}  // namespace

RowGroupList::RowGroupList(int64_t runs, int64_t rows, int64_t channels, Workspace& workspace)
    : limit_(row_limit(rows, channels)), groups_(workspace.take<RowGroup>(runs + rows / limit_)) {}

void RowGroupList::add(int64_t matrix, Range places) {
  const int64_t pieces = ceil_div(places.size(), limit_);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const Range own = share_of(places.size(), pieces, piece);
    groups_[count_++] = {matrix, {places.begin + own.begin, places.begin + own.end}, places.size()};
  }
}

RouteSorter::RouteSorter(int64_t routes, int64_t experts, Workspace& workspace)
    : routes_(workspace.take<int>(routes)),
      tokens_(workspace.take<int>(routes)),
      ends_(workspace.take<int>(experts)),
      scratch_(workspace.take<int>(sort_scratch_count(experts))) {}

void RouteSorter::add(const RouteIds& given, int64_t routes_each, RowGroupList& groups) {
  const int64_t first = count_;
  sort_routes(plain_sort(given, routes_ + first, nullptr, ends_), scratch_);
  for (int64_t expert = 0; expert < given.experts.size(); ++expert) {
    const int64_t begin = std::exchange(count_, first + ends_[expert]);
    if (begin < count_) groups.add(expert, {begin, count_});
  }
  for (int64_t place = first; place < count_; ++place) {
    tokens_[place] = routes_[place] / static_cast<int>(routes_each);
  }
}

}  // namespace tilewright::cpu
