#include "ops/grouped_linear/stack_checks.h"

#include <algorithm>

#include "core/workspace.h"
#include "ops/grouped_linear/segments.h"
#include "ops/quantized_linear/names.h"
#include "ops/quantized_linear/product_checks.h"

namespace tilewright {
namespace {

int64_t matrices_of(Checks& checks, const char* name, const Tensor& codes) {
  checks.input(name, codes).shape({kAnySize, kAnySize, kAnySize});
  checks.require(codes.size(0) > 0, name, "have a matrix", "none");
  return codes.size(0);
}

void check_segments(const Checks& checks, const GroupsView& groups, int64_t rows) {
  checks.ascending("ends", groups.ends, rows);
  // Only segments with their own starts can overlap.
  const int64_t marks = groups.starts ? rows : 0;
  Workspace workspace;
  bool* const taken = workspace.take<bool>(marks);
  std::fill_n(taken, marks, false);
  for_each_segment(groups, [&](int64_t segment, int64_t matrix, Range own) {
    const auto refuse = [&](const char* name, const std::string& expected, const auto&... got) {
      checks.fail(name, expected, text(got..., " at index ", segment));
    };
    if (matrix >= groups.matrices) refuse("ids", text("be below ", groups.matrices), matrix);
    if (own.begin < 0 || own.begin > rows) refuse("starts", text("be from 0 to ", rows), own.begin);
    if (own.end < own.begin || own.end > rows) {
      refuse("counts", text("be 0 or more, and stay within ", rows, " rows"),
             groups.counts[segment]);
    }
    for (int64_t row = own.begin; row < std::min(own.end, marks); ++row) {
      if (std::exchange(taken[row], true)) refuse("starts", "keep the segments apart", own.begin);
    }
  });
}

}  // namespace

StackChecks::StackChecks(Checks& checks, const StackNames& names, const QuantizedWeight& weight,
                         const Tensor& bias, const Tensor& weight_sums)
    : matrices_(matrices_of(checks, names.codes, weight.codes)),
      checks_(checks, names.prefix, matrices_),
      weight_(weight) {
  checks.require(weight.format <= WeightFormat::kMarlin, "format",
                 "be rows, packed, columns, gptq, awq, wna16 or marlin", name_of(weight.format));
  checks.require(!weight.table, "table", "be left out for a stack", "a tensor");
  weight_.codes = matrix_of(weight.codes, 0);
  steps_ = {
      .codes = matrix_step(weight.codes),
      .scales = cut(checks, names.scales, weight.scales, weight_.scales),
      .zeros = cut(checks, names.zeros, weight.zeros, weight_.zeros),
      .offsets = cut(checks, "offsets", weight.offsets, weight_.offsets),
      .groups = cut(checks, "groups", weight.groups, weight_.groups),
      .order = cut(checks, "order", weight.order, weight_.order),
      .global_scale = cut(checks, names.global_scale, weight.global_scale, weight_.global_scale),
      .bias = cut(checks, names.bias, bias, bias_),
      .weight_sums = cut(checks, "weight_sums", weight_sums, weight_sums_)};
  checks.require(!is_ggml(weight.code) || steps_.codes % 2 == 0, names.codes,
                 "have rows at even addresses", "an odd one");
}

int64_t StackChecks::cut(Checks& checks, const char* name, const Tensor& stack,
                         Tensor& first) const {
  check_stack(checks, checks.optional_input(name, stack), name, stack, matrices_);
  if (stack) first = matrix_of(stack, 0);
  return matrix_step(stack);
}

int64_t StackChecks::channels() const {
  return capacity_of(weight_.codes, weight_.format, weight_.code).channels;
}

StackedProduct StackChecks::check(WeightShape shape) {
  StackedProduct product{
      .first = {.weight = check_weight(checks_, weight_, shape), .product_scale = 1.0F},
      .steps = steps_};
  check_group_size(checks_, product.first.weight);
  checks_.optional_input("bias", bias_).floating().shape({shape.channels}).dense();
  product.first.epilogue.bias = Rows(bias_);
  product.first.epilogue.width = shape.channels;
  return product;
}

void StackChecks::check_weight_sums(StackedProduct& product) {
  Argument(checks_, "weight_sums", weight_sums_).dtype(DType::kFloat32);
  static constexpr Tensor kNoZeros;
  check_x_zeros(checks_, kNoZeros, weight_sums_, product.first);
}

void check_indices(const Checks& checks, const Device& device, const StackedProduct& product,
                   int64_t matrices) {
  if (!product.first.weight.groups && !product.first.weight.order) return;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    check_indices(checks, device, product.weight(matrix));
  }
}

GroupsView check_row_groups(Checks& checks, const RowGroups& groups, int64_t matrices, int64_t rows,
                            int64_t x_rows) {
  const Tensor& ids = groups.ids;
  const Tensor& segments = groups.ends ? groups.ends : groups.counts;
  const Argument ids_argument = checks.optional_input("ids", ids).integer().min_rank(1);
  checks.optional_input("ends", groups.ends).integer().shape({kAnySize});
  checks.optional_input("counts", groups.counts).integer().shape({kAnySize});
  checks.require(ids || segments, "ids", "be given, or else `ends` or `counts`", "none");
  checks.require(!groups.ends || !groups.counts, "counts", "be left out with `ends`", "a tensor");
  checks.require(groups.counts || !groups.starts, "starts", "come with `counts`", "none");
  checks.require(groups.counts || !groups.stops_at_empty, "stops_at_empty", "come with `counts`",
                 "none");
  checks.optional_input("starts", groups.starts).integer().shape({segments.numel()});
  if (segments) {
    ids_argument.shape({segments.numel()});
    if (!ids && segments.numel() > matrices) {
      checks.fail(groups.ends ? "ends" : "counts",
                  text("have at most ", matrices, " segments without `ids`"),
                  text(segments.numel()));
    }
  } else if (ids.rank > 2 || ids.numel() != rows) {
    checks.fail("ids", text("be [tokens] or [tokens, routes], for ", rows, " rows of `out`"),
                "shape " + shape_text(ids));
  }
  checks.require(rows <= std::numeric_limits<int>::max(), "out", "have fewer than 2^31 rows", rows);
  const bool shares_x = x_rows != rows && ids.rank == 2 && x_rows == ids.size(0);
  if (x_rows != rows && !shares_x) {
    checks.fail(
        "x",
        text("have ", rows, " rows like `out`", ids.rank == 2 ? ", or one for each token" : ""),
        text(x_rows));
  }
  return {.ids = IntegerGrid(ids),
          .ends = Integers(groups.ends),
          .counts = Integers(groups.counts),
          .starts = Integers(groups.starts),
          .stops_at_empty = groups.stops_at_empty,
          .has_segments = static_cast<bool>(segments),
          .rows_per_token = shares_x ? ids.size(1) : 1,
          .matrices = matrices};
}

void check_indices(const Checks& checks, const Device& device, const Tensor& ids,
                   const GroupsView& groups, int64_t rows) {
  if (device.kind != DeviceKind::kCpu) return;
  groups.has_segments ? check_segments(checks, groups, rows)
                      : checks.below("ids", ids, groups.matrices);
}

}  // namespace tilewright
