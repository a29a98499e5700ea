// A group of threads takes one row: it sums the squares, keeping what it read in registers, then
// scales. Short rows share a block, a warp to each.
#include <algorithm>

#include "cuda/launch.cuh"
#include "formats/floats.h"
#include "ops/norm/params.h"

namespace tilewright::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr int kShortRowsPerBlock = 4;
constexpr int kKeptChunks = 2;  // Per thread. The rest of a longer row is read again, from L2.

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Chunk {
  T values[kCount];
};

// Every thread gets the sum over threadIdx.x, added in a fixed order.
__device__ float row_sum(float value) {
  __shared__ float warp_sums[kMaxThreads / kWarp];
  const auto warp_sum = [](float sum) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(~0U, sum, distance);
    }
    return sum;
  };
  value = warp_sum(value);
  if (blockDim.x == kWarp) return value;
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarp ? warp_sums[lane] : 0.0F);
}

template <class T, int kCount>
__global__ void __launch_bounds__(kMaxThreads)
    normalize_rows(const __grid_constant__ RmsNormParams params) {
  using Values = Chunk<T, kCount>;
  const int64_t row = static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= params.x.count()) return;
  const int64_t chunks = params.width / kCount;
  const Values* const x = params.x.row<Values>(row);
  Values* const out = params.out.row<Values>(row);
  const Values* const residual = params.residual ? params.residual.row<Values>(row) : nullptr;
  Values* const sum = params.residual_out ? params.residual_out.row<Values>(row) : nullptr;
  const auto* const weight = static_cast<const Values*>(params.weight);
  const auto* const bias = static_cast<const Values*>(params.bias);

  const auto read = [&](int64_t chunk) {
    Values z = x[chunk];
    if (residual == nullptr) return z;
    const Values other = residual[chunk];
    for (int i = 0; i < kCount; ++i) {
      z.values[i] = T(fmaf(float(other.values[i]), params.residual_scale, float(z.values[i])));
    }
    return z;
  };
  float squares = 0;
  const auto add_squares = [&](const Values& z) {
    for (const T value : z.values) squares = fmaf(float(value), float(value), squares);
  };

  Values kept[kKeptChunks] = {};
#pragma unroll
  for (int i = 0; i < kKeptChunks; ++i) {
    const int64_t chunk = threadIdx.x + i * blockDim.x;
    if (chunk < chunks) kept[i] = read(chunk);
  }
  for (const Values& z : kept) add_squares(z);
  const int64_t first_unkept = threadIdx.x + kKeptChunks * blockDim.x;
  for (int64_t chunk = first_unkept; chunk < chunks; chunk += blockDim.x) add_squares(read(chunk));

  const float rstd = 1.0F / sqrtf(row_sum(squares) / float(params.width) + params.eps);
  if (params.rstd && threadIdx.x == 0) *params.rstd.row<float>(row) = rstd;

  const auto write = [&](int64_t chunk, Values z) {
    if (sum != nullptr) sum[chunk] = z;
    const Values factors = weight != nullptr ? weight[chunk] : Values{};
    const Values terms = bias != nullptr ? bias[chunk] : Values{};
    const float offset = params.weight_offset + (weight != nullptr ? 0.0F : 1.0F);
    for (int i = 0; i < kCount; ++i) {
      z.values[i] = T(fmaf(float(z.values[i]) * rstd, float(factors.values[i]) + offset,
                           float(terms.values[i])));
    }
    out[chunk] = z;
  };
#pragma unroll
  for (int i = 0; i < kKeptChunks; ++i) {
    const int64_t chunk = threadIdx.x + i * blockDim.x;
    if (chunk < chunks) write(chunk, kept[i]);
  }
  for (int64_t chunk = first_unkept; chunk < chunks; chunk += blockDim.x) write(chunk, read(chunk));
}

template <class T, int kCount>
void launch_as(const RmsNormParams& params, cudaStream_t stream) {
  const int64_t threads =
      std::min<int64_t>(round_up(ceil_div(params.width / kCount, kKeptChunks), kWarp), kMaxThreads);
  const dim3 block(threads, threads == kWarp ? kShortRowsPerBlock : 1);
  normalize_rows<T, kCount><<<ceil_div(params.x.count(), block.y), block, 0, stream>>>(params);
}

template <class T>
void launch_for(const RmsNormParams& params, cudaStream_t stream) {
  constexpr int kBytes = 16;
  const auto aligned = [](const void* data) {
    return reinterpret_cast<std::uintptr_t>(data) % kBytes == 0;
  };
  if (params.width * sizeof(T) % kBytes == 0 && params.x.aligned_to(kBytes) &&
      params.out.aligned_to(kBytes) && params.residual.aligned_to(kBytes) &&
      params.residual_out.aligned_to(kBytes) && aligned(params.weight) && aligned(params.bias)) {
    launch_as<T, kBytes / sizeof(T)>(params, stream);
  } else {
    launch_as<T, 1>(params, stream);
  }
}

void launch(const RmsNormParams& params, cudaStream_t stream) {
  visit_float(params.x.dtype(), [&]<class T>() { launch_for<T>(params, stream); });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(rms_norm, RmsNormParams, launch)

}  // namespace tilewright::cuda
