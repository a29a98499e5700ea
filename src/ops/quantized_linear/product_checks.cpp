#include "ops/quantized_linear/product_checks.h"

#include <algorithm>

#include "ops/quantized_linear/names.h"

namespace tilewright {
namespace {

using enum DType;

/// A longer sum of int8 products could overflow an i32.
constexpr int64_t kMaxIntegerDepth = 65536;

RowScales view_scales(Checks& checks, const Tensor& scales, int64_t asked, int64_t rows,
                      int64_t depth) {
  const Argument argument = checks.optional_input("x_scales", scales).dtype(kFloat32);
  checks.require(asked >= 0, "x_group_size", "be 0 or more", asked);
  checks.require(scales || asked == 0, "x_group_size", "be left out without `x_scales`", asked);
  if (!scales) return {};
  const bool shared = scales.numel() == 1;
  if (!shared) scales.rank == 1 ? argument.shape({rows}) : argument.shape({rows, kAnySize});
  const int64_t groups = shared || scales.rank == 1 ? 1 : scales.size(1);
  RowScales view{.data = static_cast<const float*>(scales.data),
                 .row_stride = shared ? 0 : scales.stride(0)};
  if (depth == 0) return view;
  checks.require(asked > 0 || (groups > 0 && depth % groups == 0), "x_scales",
                 "have groups that divide x evenly, or an `x_group_size`", groups);
  const int64_t size = asked > 0 ? std::min(asked, depth) : depth / groups;
  if (ceil_div(depth, size) != groups) {
    checks.fail("x_group_size", text("cut ", depth, " inputs into ", groups, " groups"),
                text(asked));
  }
  if (groups == 1) return view;
  checks.require(size % kRunInputs == 0, "x_scales", "have groups of a multiple of 32 inputs",
                 size);
  view.group_stride = scales.stride(1);
  view.group_size = size;
  return view;
}

}  // namespace

Argument check_x(Checks& checks, const Tensor& x, const QuantizedWeight& weight) {
  const Argument argument = checks.input("x", x).dense();
  if (weight.code == WeightCode::kFloat) {
    const DType own = weight.codes.dtype;
    const bool has_two = own == kBFloat16 || own == kFloat16;
    has_two ? argument.dtype({own, kFloat32}) : argument.floating();
    if (own == kFloat32) argument.dtype(own);
  } else if (x.device.kind == DeviceKind::kCuda) {
    argument.dtype({kBFloat16, kFloat16, kInt8, kFloat8E4M3});
  } else {
    argument.dtype({kBFloat16, kFloat16, kFloat32, kInt8, kFloat8E4M3});
  }
  return argument;
}

void check_operand(const Checks& checks, const char* op, const char* name, DType dtype,
                   const WeightView& weight) {
  const bool integer = dtype == kInt8;
  if (integer ? !weight.is_integer() : dtype == kFloat8E4M3 && weight.code != WeightCode::kE4M3) {
    throw TypeError(text(op, ": `", name, "` must be a float or match the codes, got ",
                         integer ? "int8" : "e4m3", " for ", name_of(weight.code), " in ",
                         name_of(weight.format)));
  }
  checks.require(!integer || weight.depth <= kMaxIntegerDepth, name,
                 "have at most 65536 int8 inputs", weight.depth);
}

RowScales check_x_scales(Checks& checks, const char* op, const Tensor& x, const Tensor& scales,
                         int64_t group_size, const WeightView& weight) {
  check_operand(checks, op, "x", x.dtype, weight);
  checks.require(size_of(x.dtype) == 1 || !scales, "x_scales", "be left out for a float x",
                 "a tensor");
  const RowScales view = view_scales(checks, scales, group_size, Rows(x).count(), weight.depth);
  checks.require(view.group_size == 0 || !weight.order, "x_scales",
                 "have one group if there is an `order`", "more");
  return view;
}

void check_x_zeros(Checks& checks, const Tensor& zeros, const Tensor& sums,
                   QuantizedLinearParams& params) {
  const WeightView& weight = params.weight;
  const int64_t rows = params.x.count();
  checks.optional_input("weight_sums", sums)
      .dtype({kInt32, kFloat32})
      .shape({weight.channels})
      .dense();
  const Argument zeros_argument = checks.optional_input("x_zeros", zeros).dtype(kInt32);
  if (zeros.numel() != 1) {
    zeros.rank == 2 ? zeros_argument.shape({rows, 1}) : zeros_argument.shape({rows});
  }
  checks.require(sums || !zeros, "weight_sums", "come with `x_zeros`", "none");
  checks.require(!sums || (params.x.dtype() == kInt8 && params.x_scales.group_size == 0),
                 "weight_sums", "be left out unless x is int8, with one group", "a tensor");
  checks.require(
      !sums || sums.dtype == kFloat32 || !(weight.is_grouped() || weight.zeros || weight.offsets),
      "weight_sums", "be float32 for a weight with groups, zeros or offsets", "int32");
  checks.require(!sums || sums.dtype != kInt32 || weight.code != WeightCode::kE2M1, "weight_sums",
                 "be float32 for e2m1, whose codes are not whole numbers", "int32");
  params.weight_sums = List::elements_of(sums);
  if (zeros) {
    const int64_t stride = zeros.numel() == 1 ? 0 : zeros.stride(0) * size_of(zeros.dtype);
    params.x_zeros = Integers(List(static_cast<std::byte*>(zeros.data), zeros.dtype, rows, stride));
  }
}

}  // namespace tilewright
