#pragma once

#include "ops/quantized_linear/params.h"

namespace tilewright {

/// Checked `RowGroups`.
struct GroupsView {
  IntegerGrid ids;
  Integers ends;
  Integers counts;
  Integers starts;
  bool stops_at_empty = false;
  bool has_segments = false;   ///< If not, `ids` has an element for each row of the result.
  int64_t rows_per_token = 1;  ///< How many consecutive rows of the result share a row of x.
  int64_t matrices = 0;
};

/// The bytes from each matrix's tensor to the next one's. They are 0 for an absent tensor.
struct MatrixSteps {
  int64_t codes = 0;
  int64_t scales = 0;
  int64_t zeros = 0;
  int64_t offsets = 0;
  int64_t groups = 0;
  int64_t order = 0;
  int64_t global_scale = 0;
  int64_t bias = 0;
  int64_t weight_sums = 0;
};

/// A product with any matrix of a stack.
struct StackedProduct {
  QuantizedLinearParams first;  ///< With the first matrix, and its bias and `weight_sums`.
  MatrixSteps steps;

  [[nodiscard]] TILEWRIGHT_INLINE WeightView weight(int64_t matrix) const {
    WeightView view = first.weight;
    view.codes.data += matrix * steps.codes;
    view.scales.data += matrix * steps.scales;
    view.zeros.data += matrix * steps.zeros;
    view.offsets.data += matrix * steps.offsets;
    view.groups = view.groups.moved(matrix * steps.groups);
    view.order = view.order.moved(matrix * steps.order);
    view.global_scale = view.global_scale.moved(matrix * steps.global_scale);
    return view;
  }
  [[nodiscard]] TILEWRIGHT_INLINE Rows bias(int64_t matrix) const {
    return first.epilogue.bias.moved(matrix * steps.bias);
  }
  [[nodiscard]] TILEWRIGHT_INLINE List weight_sums(int64_t matrix) const {
    return first.weight_sums.moved(matrix * steps.weight_sums);
  }
};

struct GroupedLinearParams {
  static constexpr const char* kName = "grouped_linear";
  StackedProduct product;
  GroupsView groups;
  Rows row_weights;  ///< Of one float each.
};

struct AddLoraParams {
  static constexpr const char* kName = "add_lora";
  StackedProduct shrink;  ///< Without an `out`. Its `product_scale` is the adapters' scale.
  StackedProduct expand;  ///< Without an `x`. Its residual is its `out`.
  GroupsView groups;
};

}  // namespace tilewright
