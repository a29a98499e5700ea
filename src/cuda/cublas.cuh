// Dense products by cuBLASLt, which is loaded on first use: PyTorch's copy, or the system's.
#pragma once

#include "core/common.h"
#include "cuda/device.cuh"

namespace tilewright::cuda {

/// Row-major, with rows that do not overlap.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kOther;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  ///< In elements.
};

/// out = x · weightᵀ + bias + residual, summed in f32 in a fixed order. out has x's dtype or f32,
/// and bias and residual, which are optional, have out's.
struct DenseProduct {
  static constexpr int64_t kWorkspaceBytes = 4 << 20;

  Matrix out;
  Matrix x;
  Matrix weight;
  const void* bias = nullptr;
  Matrix residual;
};

/// Returns false, having launched nothing, if cuBLASLt has no kernel for `product`.
[[nodiscard]] bool try_multiply(const DenseProduct& product, std::byte* workspace,
                                cudaStream_t stream);

}  // namespace tilewright::cuda
