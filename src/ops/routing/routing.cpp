#include "tilewright/routing.h"

#include <cmath>

#include "core/workspace.h"
#include "ops/launch.h"
#include "ops/quantize/checks.h"
#include "ops/routing/cpu/sort.h"

namespace tilewright {
namespace {

/// Kernels count experts, routes and positions in ints.
constexpr int64_t kMostItems = int64_t{1} << 30;

int checked_count(const Checks& checks, const char* name, int64_t value, int64_t least,
                  int64_t most = kMostItems) {
  if (value < least || value > most) {
    checks.fail(name, text("be from ", least, " to ", most), text(value));
  }
  return static_cast<int>(value);
}

void require_one_element(const Checks& checks, const char* name, const Tensor& tensor) {
  checks.require(!tensor || tensor.numel() == 1, name, "have one element", tensor.numel());
}

void require_room(const Checks& checks, const char* name, const Tensor& tensor, int64_t needed) {
  if (tensor && tensor.size(0) < needed) {
    checks.fail(name, text("have a length of ", needed, " or more"), text(tensor.size(0)));
  }
}

Integers column_of(const Tensor& matrix, int64_t column) {
  if (!matrix) return {};
  const List first = List::elements_of(matrix);
  return Integers(
      first.part({0, matrix.size(0)}, column * matrix.stride(1) * size_of(matrix.dtype)));
}

/// The most positions that any ids can take.
int64_t most_positions(const SortRoutesParams& params) {
  const int64_t experts = params.given.experts.size();
  const int64_t routes = params.given.routes.size();
  if (params.capacity > 0) return experts * round_up(params.capacity, params.block_size);
  return round_down(routes + std::min(experts, routes) * (params.block_size - 1),
                    params.block_size);
}

PermutedRows check_permuted(Checks& checks, const Tensor& x, const Tensor& order, int64_t routes) {
  checks.input("order", order).integer().shape({kAnySize});
  return {Rows(x), Integers(order), checked_count(checks, "routes", routes, 1)};
}

void check_factor_rows(const Checks& checks, const PermuteQuantizeParams& params) {
  const Integers& order = params.source.order;
  for (int64_t position = 0; position < order.count(); ++position) {
    const int64_t route = order[position];
    if (route < 0 || Range{0, params.factors.count()}.contains(params.factor_row(route))) continue;
    checks.fail("ids", "name rows of `factors`", text(params.ids[route], " at index ", route));
  }
}

}  // namespace

void route_tokens(const Tensor& weights, const Tensor& ids, const Tensor& logits,
                  const RouteOptions& options) {
  Checks checks(RouteTokensParams::kName);
  checks.input("logits", logits).floating().dense();
  const int64_t experts = logits.size(-1);
  checks.require(experts <= kMostItems, "logits", "have at most 2^30 experts", experts);
  checks.output("ids", ids).integer().shape_with_width(logits, kAnySize);
  const int64_t routes = ids.size(-1);
  checks.output("weights", weights).floating().shape_with_width(logits, routes);
  checks.optional_input("bias", options.bias).floating().shape({experts}).dense();
  checks.optional_output("scores", options.scores)
      .dtype(DType::kFloat32)
      .shape_with_width(logits, experts)
      .dense();
  const int groups = checked_count(checks, "groups", options.groups, 1);
  if (experts % groups != 0) {
    checks.fail("groups", text("divide the ", experts, " experts"), text(groups));
  }
  const int kept_groups = checked_count(checks, "kept_groups", options.kept_groups, 1, groups);
  const int64_t eligible = experts / groups * kept_groups;
  if (routes > eligible) {
    checks.fail("ids", text("have at most ", eligible, " routes for a token"), text(routes));
  }
  const int group_top =
      checked_count(checks, "group_top", options.group_top, 1, experts > groups ? 2 : 1);
  checks.require(options.eps >= 0 && std::isfinite(options.eps), "eps", "be finite and 0 or more",
                 options.eps);
  checks.require(options.renormalize || options.eps == 0, "eps", "be 0 without `renormalize`",
                 options.eps);
  const Device device = checks.finish();
  if (logits.numel() == 0) return;
  launch(device, RouteTokensParams{.weights = Rows::elements_of(weights),
                                   .ids = IntegerGrid(ids),
                                   .logits = Rows(logits),
                                   .scores = Rows(options.scores),
                                   .bias = Rows(options.bias),
                                   .experts = static_cast<int>(experts),
                                   .routes = static_cast<int>(routes),
                                   .groups = groups,
                                   .kept_groups = kept_groups,
                                   .group_top = group_top,
                                   .scoring = options.scoring,
                                   .renormalize = options.renormalize,
                                   .eps = options.eps,
                                   .scale = options.scale});
}

void sort_routes(const Tensor& order, const Tensor& ids, std::int64_t experts,
                 const SortOptions& options) {
  Checks checks(SortRoutesParams::kName);
  checks.input("ids", ids).integer();
  checks.require(ids.numel() <= kMostItems, "ids", "have at most 2^30 elements", ids.numel());
  checked_count(checks, "experts", experts, 1);
  const int64_t first =
      std::max(checked_count(checks, "first_expert", options.first_expert, -1), 0);
  checks.output("order", order).integer().shape({kAnySize});
  checks.optional_output("positions", options.positions)
      .integer()
      .shape(std::span(ids.shape).first(ids.rank));
  checks.optional_output("ends", options.ends).integer().shape({experts});
  checks.optional_output("counts", options.counts).integer().shape({experts});
  checks.optional_output("active", options.active).integer().shape({kAnySize, 2});
  checks.optional_output("block_experts", options.block_experts).integer().shape({kAnySize});
  checks.optional_output("total", options.total).integer();
  require_one_element(checks, "total", options.total);
  const bool is_shard = options.first_expert >= 0;
  const SortRoutesParams params{
      .given = {IntegerGrid(ids), {0, ids.numel()}, {first, first + experts}},
      .id_rule = is_shard ? nullptr : "sort_routes: `ids` must be below `experts`",
      .order = Integers(order),
      .positions = IntegerGrid(options.positions),
      .ends = Integers(options.ends),
      .counts = Integers(options.counts),
      .active_ids = column_of(options.active, 0),
      .active_counts = column_of(options.active, 1),
      .block_experts = Integers(options.block_experts),
      .total = Integers(options.total),
      .capacity = checked_count(checks, "capacity", options.capacity, 0),
      .block_size = checked_count(checks, "block_size", options.block_size, 1),
      .padding = checked_count(checks, "padding", options.padding, -kMostItems)};
  const int64_t positions = most_positions(params);
  checks.require(positions <= kMostItems, "order", "need at most 2^30 positions", positions);
  require_room(checks, "order", order, positions);
  require_room(checks, "block_experts", options.block_experts, positions / params.block_size);
  require_room(checks, "active", options.active, experts);
  const Device device = checks.finish();
  if (device.kind != DeviceKind::kCpu) return cuda::dispatch(params, device);
  if (!is_shard) checks.below("ids", ids, experts);
  Workspace workspace;
  cpu::sort_routes(params, workspace.take<int>(cpu::sort_scratch_count(experts)));
}

void unsort_routes(const Tensor& ids, const Tensor& order, const Tensor& block_experts,
                   const Tensor& total, std::int64_t block_size) {
  Checks checks(UnsortRoutesParams::kName);
  checks.input("order", order).integer().shape({kAnySize});
  checks.input("block_experts", block_experts).integer().shape({kAnySize});
  checks.input("total", total).integer();
  require_one_element(checks, "total", total);
  checks.output("ids", ids).integer();
  const UnsortRoutesParams params{.ids = IntegerGrid(ids),
                                  .order = Integers(order),
                                  .block_experts = Integers(block_experts),
                                  .total = Integers(total),
                                  .block_size = checked_count(checks, "block_size", block_size, 1)};
  const Device device = checks.finish();
  if (ids.numel() == 0) return;
  if (device.kind != DeviceKind::kCpu) return cuda::dispatch(params, device);
  const int positions = checked_count(checks, "total", params.total[0], 0, params.room());
  for (int position = 0; position < positions; ++position) params.unsort(position);
}

void permute_rows(const Tensor& out, const Tensor& x, const Tensor& order, std::int64_t routes) {
  using enum DType;
  Checks checks(PermuteRowsParams::kName);
  checks.input("x", x)
      .dtype({kBFloat16, kFloat16, kFloat32, kFloat8E4M3, kFloat8E5M2, kInt64, kInt32, kInt16,
              kInt8, kUInt8})
      .shape({kAnySize, kAnySize})
      .dense();
  const PermutedRows source = check_permuted(checks, x, order, routes);
  checks.output("out", out).dtype(x.dtype).shape({order.size(0), x.size(1)}).dense();
  const Device device = checks.finish();
  if (device.kind == DeviceKind::kCpu) checks.below("order", order, source.route_count());
  if (out.numel() == 0) return;
  launch(device, PermuteRowsParams{Rows(out), source, x.size(1) * size_of(x.dtype)});
}

void permute_quantize(const Tensor& out, const Tensor& x, const Tensor& order, std::int64_t routes,
                      const Tensor& scales, const QuantizeOptions& options,
                      const SmoothingOptions& smoothing) {
  const auto& [factors, offset, ids, first_expert] = smoothing;
  Checks checks(PermuteQuantizeParams::kName);
  checks.input("x", x).floating().shape({kAnySize, kAnySize}).dense();
  const PermutedRows source = check_permuted(checks, x, order, routes);
  const Tensor permuted = Tensor::contiguous(nullptr, x.dtype, {order.size(0), x.size(1)});
  const Quantizer quantizer = check_quantizer(checks, out, permuted, x.size(1), scales, options);
  require_one_pass(checks, quantizer);
  const bool has_one_factor = factors.numel() == 1 && !ids;
  const Argument factors_argument =
      ids ? checks.input("factors", factors) : checks.optional_input("factors", factors);
  factors_argument.dtype(DType::kFloat32);
  if (!has_one_factor) factors_argument.shape({ids ? kAnySize : 1, x.size(1)}).dense();
  checks.optional_input("offset", offset).dtype(DType::kFloat32);
  require_one_element(checks, "offset", offset);
  checks.optional_input("ids", ids).integer().shape({x.size(0), routes});
  const PermuteQuantizeParams params{
      .quantizer = quantizer,
      .source = source,
      .factors = has_one_factor ? Rows() : Rows(factors),
      .factor = has_one_factor ? static_cast<const float*>(factors.data) : nullptr,
      .offset = static_cast<const float*>(offset.data),
      .ids = IntegerGrid(ids),
      .first_expert = checked_count(checks, "first_expert", first_expert, 0, ids ? kMostItems : 0)};
  const Device device = checks.finish();
  if (device.kind == DeviceKind::kCpu) {
    checks.below("order", order, source.route_count());
    if (ids) check_factor_rows(checks, params);
  }
  if (out.numel() > 0) launch(device, params);
}

void combine_routes(const Tensor& out, const Tensor& rows, const Tensor& positions,
                    const Tensor& weights) {
  Checks checks(CombineRoutesParams::kName);
  checks.input("rows", rows).floating().dense();
  checks.input("positions", positions).integer().min_rank(1);
  const int64_t routes = positions.size(-1);
  checks.optional_input("weights", weights).floating().shape_with_width(positions, routes);
  checks.output("out", out).floating().shape_with_width(positions, rows.size(-1)).dense();
  const Device device = checks.finish();
  const CombineRoutesParams params{.out = Rows(out),
                                   .rows = Rows(rows),
                                   .positions = IntegerGrid(positions),
                                   .weights = Rows::elements_of(weights),
                                   .tokens = {0, Rows(out).count()},
                                   .routes = routes,
                                   .width = rows.size(-1)};
  if (device.kind == DeviceKind::kCpu) checks.below("positions", positions, params.rows.count());
  if (out.numel() > 0) launch(device, params);
}

}  // namespace tilewright
