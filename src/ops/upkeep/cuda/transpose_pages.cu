// A byte keeps its place within its cell. So a block can take the same slice of each of a page's
// cells into shared memory, and write them back in their new order, whatever other blocks do.
#include <bit>

#include "cuda/tma.cuh"
#include "ops/upkeep/cuda/page_batch.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int64_t kUsualTileBytes = 32 << 10;  // Several blocks then share a processor.
constexpr int64_t kLargestTileBytes = 128 << 10;
constexpr int64_t kLeastSliceBytes = 128;  // A line of the cache.

struct Transposition {
  Divisor rows;
  int columns;
  int64_t cell_words;
  int slice_bits;  ///< log₂ of the words in a slice.
  Divisor slices;
  PageBatch batch;
};

template <class Word>
__global__ void __launch_bounds__(kThreads)
    transpose_slices(const __grid_constant__ Transposition call) {
  Word* const tile = &dynamic_shared<Word>();
  const int64_t first = int64_t{blockIdx.x % call.slices} << call.slice_bits;
  const int words = call.rows.value() * call.columns << call.slice_bits;
  const int mask = (1 << call.slice_bits) - 1;
  const int width = static_cast<int>(min(call.cell_words - first, int64_t{mask} + 1));
  await_inputs();
  Word* const page = reinterpret_cast<Word*>(call.batch.pages(blockIdx.x / call.slices).target);
  if (page == nullptr) return;
  const auto in_page = [&](int i) -> Word& {
    return page[(i >> call.slice_bits) * call.cell_words + first + (i & mask)];
  };
  for (int i = threadIdx.x; i < words; i += kThreads) {
    if ((i & mask) >= width) continue;
    if constexpr (std::is_same_v<Word, uint4>) {
      copy_vector(tile[i], &in_page(i));
    } else {
      tile[i] = in_page(i);
    }
  }
  finish_copies();
  __syncthreads();
  for (int i = threadIdx.x; i < words; i += kThreads) {
    const int cell = i >> call.slice_bits;
    const int source = cell % call.rows * call.columns + cell / call.rows;
    if ((i & mask) < width) in_page(i) = tile[(source << call.slice_bits) + (i & mask)];
  }
}

void launch(const TransposePagesParams& params, cudaStream_t stream) {
  const CellMatrix& matrix = params.matrix;
  const auto floor = [](int64_t bytes) -> int64_t { return std::bit_floor<std::uint64_t>(bytes); };
  const int64_t slice_bytes =
      std::min({std::max(floor(kUsualTileBytes / matrix.cells()), kLeastSliceBytes),
                floor(kLargestTileBytes / matrix.cells()), floor(2 * matrix.cell_bytes - 1)});
  const Guard in_cache("transpose_pages: `pages` must name pages of the caches");
  const auto launch_batch = [&](const PageBatch& batch) {
    batch.visit_word(matrix.cell_bytes | slice_bytes, [&]<class Word>() {
      const int64_t slices = ceil_div(matrix.cell_bytes, slice_bytes);
      const Transposition call{.rows = Divisor(matrix.rows),
                               .columns = static_cast<int>(matrix.columns),
                               .cell_words = matrix.cell_bytes / int64_t{sizeof(Word)},
                               .slice_bits = std::countr_zero(slice_bytes / sizeof(Word)),
                               .slices = Divisor(slices),
                               .batch = batch};
      launch_kernel(transpose_slices<Word>,
                    {.blocks = batch.count() * slices,
                     .threads = kThreads,
                     .shared_bytes = static_cast<int>(matrix.cells() * slice_bytes)},
                    stream, call);
    });
  };
  PageBatch::for_each(params.caches, params.caches, params.pages, in_cache, launch_batch);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(transpose_pages, TransposePagesParams, launch)

}  // namespace tilewright::cuda
