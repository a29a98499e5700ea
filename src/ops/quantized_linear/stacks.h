// A stack is a tensor whose first dimension counts matrices. An absent one has absent matrices.
#pragma once

#include "core/checks.h"

namespace tilewright {

inline void check_stack(const Checks& checks, const Argument& argument, const char* name,
                        const Tensor& stack, int64_t matrices) {
  argument.min_rank(1);
  if (!stack || stack.size(0) == matrices) return;
  checks.fail(name, text("have ", matrices, " matrices in its first dimension"),
              "shape " + shape_text(stack));
}

/// The bytes from each matrix to the next.
inline int64_t matrix_step(const Tensor& stack) {
  return stack.numel() > 0 ? stack.stride(0) * size_of(stack.dtype) : 0;
}

inline Tensor matrix_of(const Tensor& stack, int64_t index) {
  Tensor matrix = stack;
  if (!stack) return matrix;
  matrix.data = static_cast<std::byte*>(stack.data) + index * matrix_step(stack);
  --matrix.rank;
  for (int dim = 0; dim < matrix.rank; ++dim) {
    matrix.shape[dim] = stack.shape[dim + 1];
    matrix.strides[dim] = stack.strides[dim + 1];
  }
  matrix.shape[matrix.rank] = matrix.strides[matrix.rank] = 0;
  return matrix;
}

}  // namespace tilewright
