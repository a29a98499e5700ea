// The checks of stacks of matrices, and of the groups of rows that choose among them.
#pragma once

#include "ops/grouped_linear/params.h"
#include "ops/quantized_linear/stacks.h"
#include "ops/quantized_linear/weight_checks.h"
#include "tilewright/grouped_linear.h"

namespace tilewright {

/// What an op calls the tensors of a stack that it may have two of.
struct StackNames {
  const char* prefix = "";
  const char* codes = "codes";
  const char* scales = "scales";
  const char* zeros = "zeros";
  const char* global_scale = "global_scale";
  const char* bias = "bias";
};

/// The tensors of a stack. Those of its first matrix pass the checks of a single matrix.
class StackChecks {
 public:
  /// Declares the tensors to `checks`.
  StackChecks(Checks& checks, const StackNames& names, const QuantizedWeight& weight,
              const Tensor& bias, const Tensor& weight_sums);

  [[nodiscard]] int64_t matrices() const { return matrices_; }
  /// As many as the codes hold.
  [[nodiscard]] int64_t channels() const;

  /// With only the weight and the bias.
  StackedProduct check(WeightShape shape);
  /// For once `product` has its x.
  void check_weight_sums(StackedProduct& product);

 private:
  /// Declares `stack`, cuts it down to its first matrix, and returns the bytes to the next.
  int64_t cut(Checks& checks, const char* name, const Tensor& stack, Tensor& first) const;

  int64_t matrices_;
  Checks checks_;
  QuantizedWeight weight_;
  Tensor bias_;
  Tensor weight_sums_;
  MatrixSteps steps_;
};

/// For after `checks.finish`. A GPU guards indices in its kernels instead.
void check_indices(const Checks& checks, const Device& device, const StackedProduct& product,
                   int64_t matrices);

/// Declares the tensors of `groups`, for a result and an x with these numbers of rows.
GroupsView check_row_groups(Checks& checks, const RowGroups& groups, int64_t matrices, int64_t rows,
                            int64_t x_rows);

/// For after `checks.finish`, too.
void check_indices(const Checks& checks, const Device& device, const Tensor& ids,
                   const GroupsView& groups, int64_t rows);

}  // namespace tilewright
