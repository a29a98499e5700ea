// A thread takes one column of several rows. Stores coalesce, and the scattered loads meet in L1.
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "ops/gather/params.h"

namespace tilewright::cuda {
namespace {

constexpr int kRowsTogether = 4;

template <class T>
struct Gather {
  GatherColumnsParams params;
  Guard in_row{"gather_columns: `columns` must stay within the columns of `x`"};

  TILEWRIGHT_DEVICE void operator()(int64_t rows, int64_t index) const {
    const int64_t column = params.columns[index];
    if (!in_row.holds(Range{0, params.x_width}.contains(column), column)) return;
    const int64_t first = rows * kRowsTogether;
    T values[kRowsTogether] = {};
#pragma unroll
    for (int i = 0; i < kRowsTogether; ++i) {
      if (first + i < params.x.count()) values[i] = params.x.row<T>(first + i)[column];
    }
#pragma unroll
    for (int i = 0; i < kRowsTogether; ++i) {
      if (first + i < params.x.count()) params.out.row<T>(first + i)[index] = values[i];
    }
  }
};

void launch(const GatherColumnsParams& params, cudaStream_t stream) {
  params.visit_size([&]<class T>() {
    for_each_piece(ceil_div(params.x.count(), kRowsTogether), params.columns.count(), stream,
                   Gather<T>{params});
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(gather_columns, GatherColumnsParams, launch)

}  // namespace tilewright::cuda
