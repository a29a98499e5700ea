// How the rows of a product relate to those of x, of `out`, and to the matrices of a stack.
#pragma once

#include "ops/quantized_linear/cuda/product/call.cuh"

namespace tilewright::cuda {

struct Grouping {
  int64_t rows;  ///< Of the product. Segments need not cover them all.
  Segments segments;
  RowMap map;
  const int* sorted_rows = nullptr;  ///< How many of `map.routes` there are, if they were sorted.
  IntegerGrid route_ids;             ///< Of all routes, unless the caller gave segments.
  /// Whether x has a row for each token, from `first_token` on, and not for each row here.
  bool gathers = false;
  int64_t first_token = 0;
  int64_t rows_per_token = 1;
  /// If not empty, the only columns of `out` to compute: whole pairs of tiles, but for the last.
  Range columns;
  const char* order_rule;
  const char* groups_rule;
};

}  // namespace tilewright::cuda
