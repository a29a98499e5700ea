// Rows with ids are sorted by them. Rows in segments are their own places.
#include "cpu/dispatch.h"
#include "ops/grouped_linear/cpu/grouped_gemm.h"
#include "ops/grouped_linear/segments.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

struct Grouping {
  std::span<const RowGroup> groups;
  GemmRows rows;
};

Grouping group_rows(const GroupsView& view, int64_t rows, int64_t channels, Workspace& workspace) {
  if (view.has_segments) {
    RowGroupList list(view.ends.count() + view.counts.count(), rows, channels, workspace);
    for_each_segment(view, [&](int64_t /*segment*/, int64_t matrix, Range own) {
      if (matrix >= 0) list.add(matrix, own);
    });
    return {list.all(), {.count = rows}};
  }
  RowGroupList list(view.matrices, rows, channels, workspace);
  RouteSorter sorter(rows, view.matrices, workspace);
  sorter.add({.ids = view.ids, .routes = {0, rows}, .experts = {0, view.matrices}},
             view.rows_per_token, list);
  return {list.all(), {.count = sorter.count(), .x = {sorter.tokens()}, .out = {sorter.routes()}}};
}

}  // namespace

template <>
void run(const GroupedLinearParams& params) {
  const QuantizedLinearParams& first = params.product.first;
  Workspace workspace;
  auto [groups, rows] =
      group_rows(params.groups, first.epilogue.out.count(), first.weight.channels, workspace);
  if (params.row_weights) {
    auto* const weights = workspace.take<float>(rows.count);
    gather_floats(weights, params.row_weights, rows.out, rows.count);
    rows.output_weights = weights;
  }
  GroupedGemm(params.product, groups, workspace).run(groups, rows);
}

/// The inner products, which are `rank` wide, stay in their places between the two halves.
template <>
void run(const AddLoraParams& params) {
  StackedProduct shrink = params.shrink;
  StackedProduct expand = params.expand;
  const int64_t rank = shrink.first.weight.channels;
  Workspace workspace;
  const auto [groups, rows] =
      group_rows(params.groups, expand.first.epilogue.out.count(), rank, workspace);
  expand.first.x = shrink.first.epilogue.out =
      take_rows(workspace, shrink.first.x.dtype(), rows.count, rank);
  const GroupedGemm shrinking(shrink, groups, workspace);
  const GroupedGemm expanding(expand, groups, workspace);
  shrinking.run(groups, {.x = rows.x});
  expanding.run(groups, {.out = rows.out});
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
