// A group of threads takes one row: it sums the squares, keeping what it read in registers, then
// scales. Groups are a power of two, and small ones share a warp and a block.
#include <algorithm>
#include <bit>

#include "cuda/chunk.cuh"
#include "cuda/warp.cuh"
#include "ops/norm/params.h"

namespace tilewright::cuda {
namespace {

constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 1024;

enum class Form : std::uint8_t {
  kPlain,     ///< Whole, aligned chunks, with a weight and no bias.
  kResidual,  ///< The same, with a residual.
  kAny,
};

// Every thread gets the sum over threadIdx.x, added in a fixed order.
TILEWRIGHT_DEVICE float row_sum(float value) {
  __shared__ float warp_sums[kMaxThreads / kWarp];
  if (blockDim.x <= kWarp) return sum_over(value, blockDim.x);
  const unsigned warps = blockDim.x / kWarp;
  float* const own = warp_sums + threadIdx.y * warps;
  value = sum_over(value);
  if (threadIdx.x % kWarp == 0) own[threadIdx.x / kWarp] = value;
  __syncthreads();
  return sum_over(own[threadIdx.x & (warps - 1)], warps);
}

/// One row's operands.
template <class In, class Out, Form kForm>
class Row {
 public:
  static constexpr int kCount = kPerVector<In>;
  using Stored = Chunk<In, kCount>;

  struct Terms {
    Stored x;
    Stored residual;
  };

  TILEWRIGHT_DEVICE Row(const RmsNormParams& params, int64_t row)
      : params_(params),
        adds_(kForm == Form::kAny ? static_cast<bool>(params.residual) : kForm == Form::kResidual),
        x_(params.x.row<In>(row)),
        out_(params.out.row<Out>(row)),
        residual_(adds_ ? params.residual.row<In>(row) : nullptr),
        sum_(adds_ && params.residual_out ? params.residual_out.row<In>(row) : nullptr) {}

  TILEWRIGHT_DEVICE Terms read(int64_t column) const {
    return {load(x_, column), adds_ ? load(residual_, column) : Stored{}};
  }

  TILEWRIGHT_DEVICE Stored add(const Terms& terms) const {
    if (!adds_) return terms.x;
    const auto x = decode(terms.x);
    const auto residual = decode(terms.residual);
    return encode<In>(
        generate<kCount>([&](int i) { return fmaf(residual[i], params_.residual_scale, x[i]); }));
  }

  TILEWRIGHT_DEVICE Stored weight(int64_t column) const {
    return weighted() ? load(params_.weight, column) : Stored{};
  }

  TILEWRIGHT_DEVICE void write_sum(int64_t column, const Stored& sum) const {
    if (sum_ != nullptr) store_chunk(sum_ + column, sum, count_from(column));
  }

  TILEWRIGHT_DEVICE void write(int64_t column, const Stored& sum, const Stored& weight,
                               float rstd) const {
    const bool biased = kForm == Form::kAny && params_.bias != nullptr;
    const auto gain = decode(weight);
    const auto bias = decode(biased ? load(params_.bias, column) : Stored{});
    const float offset = params_.weight_offset + (weighted() ? 0.0F : 1.0F);
    const auto z = decode(sum);
    const auto results =
        generate<kCount>([&](int i) { return fmaf(z[i] * rstd, gain[i] + offset, bias[i]); });
    store_chunk(out_ + column, encode<Out>(results), count_from(column));
  }

 private:
  TILEWRIGHT_DEVICE bool weighted() const {
    return kForm != Form::kAny || params_.weight != nullptr;
  }

  TILEWRIGHT_DEVICE auto count_from(int64_t column) const {
    return whole_if<kForm != Form::kAny>(params_.width - column);
  }

  TILEWRIGHT_DEVICE Stored load(const void* source, int64_t column) const {
    return load_chunk<kCount>(static_cast<const In*>(source) + column, count_from(column));
  }

  const RmsNormParams& params_;
  bool adds_;
  const In* x_;
  Out* out_;
  const In* residual_;
  In* sum_;
};

template <class Stored>
TILEWRIGHT_DEVICE float add_squares(float sum, const Stored& chunk) {
  const auto values = decode(chunk);
  for (const float value : values.values) sum = fmaf(value, value, sum);
  return sum;
}

/// Each thread keeps `kKept` chunks. The rest of a longer row is read again, from L2.
template <class In, class Out, Form kForm, int kKept>
__global__ void __launch_bounds__(kMaxThreads, 1)
    normalize_rows(const __grid_constant__ RmsNormParams params) {
  using Operands = Row<In, Out, kForm>;
  // Threads past the last row still take part in the sums, with no columns.
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t width = index < params.x.count() ? params.width : 0;
  const Operands row(params, index);
  const unsigned first = threadIdx.x * Operands::kCount;
  const unsigned step = blockDim.x * Operands::kCount;
  const auto for_each_kept = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (first + i * step < width) visit(i, first + i * step);
    }
  };
  const auto for_each_other = [&](const auto& visit) {
#pragma unroll 1
    for (int64_t column = first + kKept * step; column < width; column += step) {
      visit(column, row.add(row.read(column)));
    }
  };
  await_inputs();

  float squares = 0;
  for_each_other([&](int64_t, const auto& z) { squares = add_squares(squares, z); });
  typename Operands::Terms terms[kKept] = {};
  typename Operands::Stored kept[kKept];
  for_each_kept([&](int i, unsigned column) { terms[i] = row.read(column); });
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    kept[i] = row.add(terms[i]);
    squares = add_squares(squares, kept[i]);
    pin(kept[i].words);  // Or the compiler keeps the widened values, and fewer blocks fit.
  }

  // These overlap the wait for the other threads' sums.
  typename Operands::Stored weights[kKept];
  for_each_kept([&](int i, unsigned column) {
    weights[i] = row.weight(column);
    row.write_sum(column, kept[i]);
  });

  const float rstd = rsqrtf(row_sum(squares) / static_cast<float>(params.width) + params.eps);
  for_each_kept([&](int i, unsigned column) { row.write(column, kept[i], weights[i], rstd); });
  for_each_other([&](int64_t column, const auto& z) {
    row.write_sum(column, z);
    row.write(column, z, row.weight(column), rstd);
  });
  if (params.rstd && threadIdx.x == 0 && width > 0) *params.rstd.row<float>(index) = rstd;
}

template <class In, class Out, Form kForm, int kKept>
void launch_keeping(const RmsNormParams& params, cudaStream_t stream) {
  const unsigned across = std::bit_ceil<unsigned>(
      std::min<int64_t>(ceil_div(params.width, kKept * kPerVector<In>), kMaxThreads));
  const dim3 threads(across, ceil_div(kMinThreads, across));
  launch_kernel(normalize_rows<In, Out, kForm, kKept>,
                {.blocks = ceil_div(params.x.count(), threads.y), .threads = threads}, stream,
                params);
}

template <class In, class Out, Form kForm>
void launch_as(const RmsNormParams& params, cudaStream_t stream) {
  // A residual already puts two loads in flight, and a short row then fits one warp.
  if constexpr (kForm == Form::kResidual) {
    if (params.width <= kWarp * kPerVector<In>)
      return launch_keeping<In, Out, kForm, 1>(params, stream);
  }
  launch_keeping<In, Out, kForm, 2>(params, stream);
}

template <class In, class Out>
void launch_for(const RmsNormParams& params, cudaStream_t stream) {
  const bool whole = params.width % kPerVector<In> == 0 && params.x.aligned_to(kVectorBytes) &&
                     params.out.aligned_to(kPerVector<In> * sizeof(Out)) &&
                     params.residual.aligned_to(kVectorBytes) &&
                     params.residual_out.aligned_to(kVectorBytes) &&
                     reinterpret_cast<std::uintptr_t>(params.weight) % kVectorBytes == 0;
  if (!whole || params.weight == nullptr || params.bias != nullptr) {
    launch_as<In, Out, Form::kAny>(params, stream);
  } else if (params.residual) {
    launch_as<In, Out, Form::kResidual>(params, stream);
  } else {
    launch_as<In, Out, Form::kPlain>(params, stream);
  }
}

void launch(const RmsNormParams& params, cudaStream_t stream) {
  params.visit_types([&]<class In, class Out>() { launch_for<In, Out>(params, stream); });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(rms_norm, RmsNormParams, launch)

}  // namespace tilewright::cuda
