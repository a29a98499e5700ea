// One warp's matrix instructions.
//
// Lane 4g + t holds, of an 8 × 8 matrix, columns 2t and 2t + 1 of row g, as a pair in one register
// or as two sums. Larger operands are several such matrices, first down and then across.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/pipeline.cuh"

namespace tilewright::cuda {

TILEWRIGHT_DEVICE int fragment_row() { return lane_index() / 4; }
TILEWRIGHT_DEVICE int fragment_pair() { return lane_index() % 4; }

/// sums (16 × 8) += left (16 × 16) · rightᵀ (8 × 16), for bf16 or f16.
template <class T>
TILEWRIGHT_DEVICE void warp_multiply(float* sums, uint4 left, uint2 right) {
#define TILEWRIGHT_MMA(type)                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))
  if constexpr (std::is_same_v<T, BFloat16>) {
    TILEWRIGHT_MMA("bf16");
  } else {
    TILEWRIGHT_MMA("f16");
  }
#undef TILEWRIGHT_MMA
}

TILEWRIGHT_DEVICE unsigned transposed(unsigned matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

/// Four matrices. Lane 8m + r names row r of matrix m, in shared memory.
TILEWRIGHT_DEVICE uint4 load_matrices(const uint4& row) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(shared_address(&row))
               : "memory");
  return matrices;
}

/// Their transposes.
TILEWRIGHT_DEVICE uint4 load_transposed(const uint4& row) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(shared_address(&row))
               : "memory");
  return matrices;
}

/// Stores four matrices, with rows named in the same way.
TILEWRIGHT_DEVICE void store_matrices(uint4& row, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(&row)),
               "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

/// Stores their transposes.
TILEWRIGHT_DEVICE void store_transposed(uint4& row, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(&row)),
               "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
               : "memory");
}

}  // namespace tilewright::cuda
