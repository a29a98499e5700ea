// On a GPU, packed weights are row-major, so packing and gathering only copy rows.
#include "ops/linear/cuda/copy_rows.cuh"

#include "cuda/chunk.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "ops/linear/params.h"

namespace tilewright::cuda {
namespace {

using Unit = std::uint16_t;  // Every float dtype is a whole number of these.
constexpr int kCount = kPerVector<Unit>;

struct CopyRows {
  Rows target;
  Rows source;
  int64_t units;
  int64_t first_row;
  IntegerGrid indices;  ///< If present, these name the rows.
  Guard in_source{"gather_packed_rows: `indices` must be below the number of rows"};

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const int64_t index = indices ? indices[row] : first_row + row;
    const int64_t first = piece * kCount;
    Chunk<Unit, kCount> chunk{};
    if (index >= 0 && in_source.holds(index < source.count(), index)) {
      chunk = load_chunk<kCount>(source.row<Unit>(index) + first, units - first);
    }
    store_chunk(target.row<Unit>(row) + first, chunk, units - first);
  }
};

void copy(const Rows& target, const Rows& source, Range rows, int64_t width,
          const IntegerGrid& indices, cudaStream_t stream) {
  const int64_t units = width * size_of(source.dtype()) / sizeof(Unit);
  for_each_piece(rows.size(), ceil_div(units, kCount), stream,
                 CopyRows{target, source, units, rows.begin, indices});
}

void pack(const PackWeightParams& params, cudaStream_t stream) {
  const Rows source(params.weight);
  copy_rows(Rows(params.packed), source, {0, source.count()}, params.weight.size(-1), stream);
}

void gather(const GatherPackedRowsParams& params, cudaStream_t stream) {
  copy(params.out, Rows(params.packed), {0, params.out.count()}, params.packed.size(1),
       params.indices, stream);
}

}  // namespace

void copy_rows(const Rows& target, const Rows& source, Range rows, int64_t width,
               cudaStream_t stream) {
  copy(target, source, rows, width, {}, stream);
}

TILEWRIGHT_CUDA_ENTRY(pack_weight, PackWeightParams, pack)
TILEWRIGHT_CUDA_ENTRY(gather_packed_rows, GatherPackedRowsParams, gather)

}  // namespace tilewright::cuda
