// A counting sort on one thread. At a few nanoseconds a route, it is a thousandth of what moving
// the route's row costs.
#include "ops/routing/cpu/sort.h"

namespace tilewright::cpu {
namespace {

/// Writes what describes an expert whose positions begin at `start`, and its padding.
void describe(const SortRoutesParams& params, int expert, int start, int count) {
  const int end = start + params.span(count);
  if (params.ends) params.ends.set(expert, end);
  if (params.counts) params.counts.set(expert, count);
  for (int position = start + params.kept(count); position < end; ++position) {
    params.order.set(position, params.padding);
  }
  if (!params.block_experts) return;
  for (int block = start / params.block_size; block < end / params.block_size; ++block) {
    params.block_experts.set(block, params.given.experts.begin + expert);
  }
}

void list_active(const SortRoutesParams& params, const int* counts) {
  int64_t row = 0;
  const auto append = [&](int64_t id, int count) {
    params.active_ids.set(row, id);
    params.active_counts.set(row++, count);
  };
  for (int expert = 0; expert < params.given.experts.size(); ++expert) {
    if (counts[expert] > 0) append(params.given.experts.begin + expert, counts[expert]);
  }
  while (row < params.active_ids.count()) append(0, 0);
}

}  // namespace

void sort_routes(const SortRoutesParams& params, int* scratch) {
  const RouteIds given = params.given;
  const int64_t experts = given.experts.size();
  int* const counts = scratch;
  int* const next = scratch + experts;
  std::fill_n(counts, experts, 0);
  for (int route = 0; route < given.routes.size(); ++route) {
    if (const int expert = given.expert_with(given.id_of(route)); expert >= 0) ++counts[expert];
  }
  if (params.active_ids) list_active(params, counts);

  int* const limits = counts;
  int total = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int count = counts[expert];
    describe(params, expert, total, count);
    next[expert] = total;
    limits[expert] = total + params.kept(count);
    total += params.span(count);
  }
  if (params.total) params.total.set(0, total);

  const Integers order = params.order;
  const IntegerGrid positions = params.positions;
  for (int route = 0; route < given.routes.size(); ++route) {
    const int expert = given.expert_with(given.id_of(route));
    const int position = expert >= 0 && next[expert] < limits[expert] ? next[expert]++ : -1;
    if (position >= 0) order.set(position, route);
    if (positions) positions.set(route, position);
  }
}

}  // namespace tilewright::cpu
