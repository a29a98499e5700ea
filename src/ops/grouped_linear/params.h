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

/// The bytes from each matrix's tensor to the next one's.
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
