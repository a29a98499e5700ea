// The kernel for ops in which each thread handles one piece of one row, on its own.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/divisor.cuh"

namespace tilewright::cuda {

inline constexpr int kElementwiseThreads = 128;

template <class Body>
struct PiecesOfRows {
  int64_t rows;
  int64_t pieces;
  Divisor blocks_per_row;
  Body body;
};

template <class Body>
__global__ void __launch_bounds__(kElementwiseThreads)
    visit_pieces(const __grid_constant__ PiecesOfRows<Body> work) {
  const int64_t row = int64_t{blockIdx.x / work.blocks_per_row} * blockDim.y + threadIdx.y;
  const int64_t piece = int64_t{blockIdx.x % work.blocks_per_row} * blockDim.x + threadIdx.x;
  const bool inside = row < work.rows && piece < work.pieces;
  await_inputs();
  if (inside) work.body(row, piece);
}

/// Calls `body(row, piece)` on the GPU. Neighbouring threads get neighbouring pieces.
template <class Body>
void for_each_piece(int64_t rows, int64_t pieces, cudaStream_t stream, const Body& body) {
  if (rows * pieces == 0) return;
  if (pieces > std::numeric_limits<int>::max()) throw ValueError("a row is too long for a GPU");
  auto across = std::bit_ceil<unsigned>(std::min<int64_t>(pieces, kElementwiseThreads));
  // Narrower blocks, while that leaves many fewer threads idle.
  while (across > 32 && round_up(pieces, across) > pieces + pieces / 8) across /= 2;
  const dim3 threads(across, kElementwiseThreads / across);
  const int64_t blocks_per_row = ceil_div(pieces, across);
  launch_kernel(visit_pieces<Body>,
                {.blocks = ceil_div(rows, threads.y) * blocks_per_row, .threads = threads}, stream,
                PiecesOfRows<Body>{rows, pieces, Divisor(blocks_per_row), body});
}

}  // namespace tilewright::cuda
