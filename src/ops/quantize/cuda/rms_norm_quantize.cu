// A row's team leaves its norm in shared memory, and then splits into a team for each group.
#include <optional>

#include "cuda/scratch.cuh"
#include "ops/norm/cuda/normalize_row.cuh"
#include "ops/quantize/cuda/quantize_group.cuh"

namespace tilewright::cuda {
namespace {

constexpr int64_t kMaxSharedBytes = 128 << 10;

struct Work {
  RmsNormQuantizeParams params;
  unsigned team;
  int64_t row_bytes;
  std::byte* long_rows;  ///< Stands in for shared memory that would not hold a row.
};

template <class T, Form kForm, int kKept>
__global__ void __launch_bounds__(kMaxThreads, 1)
    normalize_and_quantize(const __grid_constant__ Work work) {
  constexpr bool kWhole = kForm != Form::kAny;
  const Quantizer& quantizer = work.params.quantizer;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  T* const normed = reinterpret_cast<T*>(
      !kWhole && work.long_rows != nullptr
          ? work.long_rows + row * work.row_bytes
          : &dynamic_shared<std::byte>() + threadIdx.y * static_cast<unsigned>(work.row_bytes));
  normalize_row<T, kForm, kKept>(work.params.norm, row, normed);
  const int shift = __ffs(static_cast<int>(work.team)) - 1;
#pragma unroll 1
  for (int64_t first = 0; first < quantizer.out.group_count; first += blockDim.x >> shift) {
    if (first == 0 || work.team > kWarp) __syncthreads();
    const int64_t group = first + (threadIdx.x >> shift);
    const bool exists = row < quantizer.out.rows.count() && group < quantizer.out.group_count;
    quantize_group<kWhole>(quantizer, row, group, exists, work.team, [&](int64_t column) {
      return decode(
          load_chunk<kPiece>(normed + column, whole_if<kWhole>(quantizer.out.width - column)));
    });
  }
}

template <class T>
void launch_for(const RmsNormQuantizeParams& params, cudaStream_t stream) {
  const Codes& out = params.quantizer.out;
  Work work{.params = params, .row_bytes = round_up(out.width * sizeof(T), kVectorBytes)};
  std::optional<Scratch> scratch;
  if (work.row_bytes > kMaxSharedBytes) {
    work.long_rows = scratch.emplace(stream, out.rows.count() * work.row_bytes).data();
  }
  const bool whole = !scratch && has_whole_pieces(out, params.norm.x);
  choose_form<T>(params.norm, whole, [&]<Form kForm, int kKept>(Grid grid) {
    work.team = std::min(team_size_for(out), grid.threads.x);
    grid.shared_bytes = scratch ? 0 : static_cast<int>(grid.threads.y * work.row_bytes);
    launch_kernel(normalize_and_quantize<T, kForm, kKept>, grid, stream, work);
  });
}

void launch(const RmsNormQuantizeParams& params, cudaStream_t stream) {
  visit_float(params.norm.x.dtype(), [&]<class T>() { launch_for<T>(params, stream); });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(rms_norm_quantize, RmsNormQuantizeParams, launch)

}  // namespace tilewright::cuda
