// A group of threads takes one row: it sums the squares, keeping what it read in registers, then
// scales. Groups are a power of two, and small ones share a warp and a block.
#include <algorithm>
#include <bit>

#include "cuda/launch.cuh"
#include "formats/floats.h"
#include "ops/norm/params.h"

namespace tilewright::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 512;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Chunk {
  T values[kCount];
};

/// What a kernel is compiled for. The plain form has a weight, and neither a residual nor a bias.
template <class InType, class OutType, int kChunkSize, bool kPlainForm>
struct Config {
  using In = InType;
  using Out = OutType;
  static constexpr int kCount = kChunkSize;
  static constexpr bool kPlain = kPlainForm;
  /// Per thread: enough loads in flight to cover memory's latency. The rest of a longer row is
  /// read again, from L2.
  static constexpr int kKeptChunks = kPlain ? 4 : 2;
};

// Every thread gets the sum over threadIdx.x, added in a fixed order.
__device__ float row_sum(float value) {
  __shared__ float warp_sums[kMaxThreads / kWarp];
  const auto sum_over = [](unsigned lanes, float sum) {
    for (unsigned distance = lanes / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(~0U, sum, distance);
    }
    return sum;
  };
  if (blockDim.x <= kWarp) return sum_over(blockDim.x, value);
  const unsigned warps = blockDim.x / kWarp;
  float* const own = warp_sums + threadIdx.y * warps;
  value = sum_over(kWarp, value);
  if (threadIdx.x % kWarp == 0) own[threadIdx.x / kWarp] = value;
  __syncthreads();
  return sum_over(warps, own[threadIdx.x & (warps - 1)]);
}

/// One row's operands.
template <class C>
class Row {
 public:
  using In = typename C::In;
  using Out = typename C::Out;
  using Values = Chunk<In, C::kCount>;
  using Results = Chunk<Out, C::kCount>;

  __device__ Row(const RmsNormParams& params, int64_t row)
      : params_(params),
        x_(params.x.row<Values>(row)),
        out_(params.out.row<Results>(row)),
        residual_(!C::kPlain && params.residual ? params.residual.row<Values>(row) : nullptr),
        sum_(!C::kPlain && params.residual_out ? params.residual_out.row<Values>(row) : nullptr) {}

  __device__ Values read(int64_t chunk) const {
    Values z = x_[chunk];
    if (residual_ == nullptr) return z;
    const Values other = residual_[chunk];
    for (int i = 0; i < C::kCount; ++i) {
      z.values[i] = In(fmaf(float(other.values[i]), params_.residual_scale, float(z.values[i])));
    }
    return z;
  }

  __device__ void write(int64_t chunk, const Values& z, float rstd) const {
    if (sum_ != nullptr) sum_[chunk] = z;
    const bool weighted = C::kPlain || params_.weight != nullptr;
    const bool biased = !C::kPlain && params_.bias != nullptr;
    const Values factors = weighted ? static_cast<const Values*>(params_.weight)[chunk] : Values{};
    const Values terms = biased ? static_cast<const Values*>(params_.bias)[chunk] : Values{};
    const float offset = params_.weight_offset + (weighted ? 0.0F : 1.0F);
    Results results;
    for (int i = 0; i < C::kCount; ++i) {
      results.values[i] = Out(fmaf(float(z.values[i]) * rstd, float(factors.values[i]) + offset,
                                   float(terms.values[i])));
    }
    out_[chunk] = results;
  }

 private:
  const RmsNormParams& params_;
  const Values* x_;
  Results* out_;
  const Values* residual_;
  Values* sum_;
};

template <class Values>
__device__ float add_squares(float sum, const Values& z) {
  for (const auto value : z.values) sum = fmaf(float(value), float(value), sum);
  return sum;
}

template <class C>
__global__ void __launch_bounds__(kMaxThreads, 1)
    normalize_rows(const __grid_constant__ RmsNormParams params) {
  // Threads past the last row still take part in the sums, with no chunks.
  const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t chunks = index < params.x.count() ? params.width / C::kCount : 0;
  const Row<C> row(params, index);
  const auto for_each_kept = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < C::kKeptChunks; ++i) {
      const unsigned chunk = threadIdx.x + i * blockDim.x;
      if (chunk < chunks) visit(i, chunk);
    }
  };
  const auto for_each_other = [&](const auto& visit) {
#pragma unroll 1
    for (int64_t i = threadIdx.x + C::kKeptChunks * blockDim.x; i < chunks; i += blockDim.x)
      visit(i);
  };

  typename Row<C>::Values kept[C::kKeptChunks] = {};
  for_each_kept([&](int i, unsigned chunk) { kept[i] = row.read(chunk); });
  float squares = 0;
  for (const auto& z : kept) squares = add_squares(squares, z);
  for_each_other([&](int64_t chunk) { squares = add_squares(squares, row.read(chunk)); });

  const float rstd = 1.0F / sqrtf(row_sum(squares) / float(params.width) + params.eps);
  if (params.rstd && threadIdx.x == 0 && chunks > 0) *params.rstd.row<float>(index) = rstd;
  for_each_kept([&](int i, unsigned chunk) { row.write(chunk, kept[i], rstd); });
  for_each_other([&](int64_t chunk) { row.write(chunk, row.read(chunk), rstd); });
}

template <class C>
void launch_as(const RmsNormParams& params, cudaStream_t stream) {
  const unsigned threads = std::bit_ceil<unsigned>(
      std::min<int64_t>(ceil_div(params.width / C::kCount, C::kKeptChunks), kMaxThreads));
  const dim3 block(threads, ceil_div(kMinThreads, threads));
  normalize_rows<C><<<ceil_div(params.x.count(), block.y), block, 0, stream>>>(params);
}

template <class T, class Out>
void launch_for(const RmsNormParams& params, cudaStream_t stream) {
  constexpr int kBytes = 16;
  const auto aligned = [](const void* data) {
    return reinterpret_cast<std::uintptr_t>(data) % kBytes == 0;
  };
  const bool vectors = params.width * sizeof(T) % kBytes == 0 && params.x.aligned_to(kBytes) &&
                       params.out.aligned_to(kBytes / sizeof(T) * sizeof(Out)) &&
                       params.residual.aligned_to(kBytes) &&
                       params.residual_out.aligned_to(kBytes) && aligned(params.weight) &&
                       aligned(params.bias);
  if (!vectors) {
    launch_as<Config<T, Out, 1, false>>(params, stream);
  } else if (params.weight != nullptr && params.bias == nullptr && !params.residual) {
    launch_as<Config<T, Out, kBytes / sizeof(T), true>>(params, stream);
  } else {
    launch_as<Config<T, Out, kBytes / sizeof(T), false>>(params, stream);
  }
}

void launch(const RmsNormParams& params, cudaStream_t stream) {
  params.visit_types([&]<class T, class Out>() { launch_for<T, Out>(params, stream); });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(rms_norm, RmsNormParams, launch)

}  // namespace tilewright::cuda
