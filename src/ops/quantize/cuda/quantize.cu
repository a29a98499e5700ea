#include "ops/quantize/cuda/quantize.cuh"

#include "cuda/elementwise.cuh"
#include "cuda/scratch.cuh"
#include "ops/quantize/cuda/quantize_group.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kMeasuringThreads = 512;
constexpr int kMeasuringBlocksPerMultiprocessor = 4;

template <class T, bool kAligned = false>
struct Plain {
  static constexpr bool kWhole = kAligned;
  Rows x;
  int64_t width;

  TILEWRIGHT_DEVICE Piece operator()(int64_t row, int64_t column) const {
    return decode(load_chunk<kPiece>(x.row<T>(row) + column, whole_if<kWhole>(width - column)));
  }
};

template <class T>
struct Measurement {
  Quantizer quantizer;
  Plain<T> source;
  float2* extents;  ///< One for each block.
  unsigned* finished;
};

/// Stores the scale and the zero of the whole tensor. The block that finishes last merges the rest.
template <class T>
__global__ void __launch_bounds__(kMeasuringThreads)
    measure_tensor(const __grid_constant__ Measurement<T> work) {
  const int64_t width = work.source.width;
  const int64_t pieces = ceil_div(width, kPiece);
  await_inputs();
  Extent<float> extent;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       index < work.source.x.count() * pieces; index += int64_t{gridDim.x} * blockDim.x) {
    const int64_t column = index % pieces * kPiece;
    include(extent, work.source(index / pieces, column), width - column);
  }
  const float2 own{
      combine_team(extent.low, blockDim.x, [](float a, float b) { return fminf(a, b); }),
      combine_team(extent.high, blockDim.x, [](float a, float b) { return fmaxf(a, b); })};
  bool is_last = false;
  if (threadIdx.x == 0) {
    work.extents[blockIdx.x] = own;
    __threadfence();
    is_last = atomicInc(work.finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  if (__syncthreads_or(is_last ? 1 : 0) == 0) return;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += blockDim.x) {
    const float2 other = __ldcg(work.extents + block);
    extent.include({other.x, other.y});
  }
  choose_step(work.quantizer, 0, 0, extent, blockDim.x, threadIdx.x == 0);
}

template <class T>
void measure(const Quantizer& quantizer, const Plain<T>& source, cudaStream_t stream) {
  const int64_t blocks =
      std::min<int64_t>(ceil_div(source.x.count() * source.width, kMeasuringThreads * kPiece),
                        multiprocessor_count() * kMeasuringBlocksPerMultiprocessor);
  const Scratch scratch(stream, blocks * sizeof(float2));
  launch_kernel(measure_tensor<T>, {.blocks = blocks, .threads = kMeasuringThreads}, stream,
                Measurement<T>{quantizer, source, reinterpret_cast<float2*>(scratch.data()),
                               scratch.counters()});
}

struct Dequantize {
  static constexpr int kCount = 8;
  DequantizeParams params;
  Divisor pieces_per_group;

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const Codes& codes = params.codes;
    const int64_t group = piece / pieces_per_group;
    const int64_t column = codes.columns(group).begin + piece % pieces_per_group * kCount;
    const int64_t count = codes.columns(group).end - column;
    const auto bytes = load_chunk<kCount>(codes.rows.row<std::int8_t>(row) + column, count);
    const float scale = codes.scale(row, group);
    const float zero = codes.zero(row, group);
    Values<kCount> values;
    if (codes.rows.dtype() == DType::kFloat8E4M3) {
      values = decode(bits_as<Chunk<Float8E4M3, kCount>>(bytes));
    } else if (codes.rows.dtype() == DType::kFloat8E5M2) {
      values = decode(bits_as<Chunk<Float8E5M2, kCount>>(bytes));
    } else {
      values = generate<kCount>(
          [&](int i) { return static_cast<std::int8_t>(bytes.words[i / 4] >> i % 4 * 8); });
    }
    store_values(params.out.at(row, column), params.out.dtype(),
                 generate<kCount>([&](int i) { return (values[i] - zero) * scale; }), count);
  }
};

void launch(const DequantizeParams& params, cudaStream_t stream) {
  const int64_t per_group = ceil_div(params.codes.group_size, Dequantize::kCount);
  for_each_piece(params.out.count(), params.codes.group_count * per_group, stream,
                 Dequantize{params, Divisor(per_group)});
}

}  // namespace

void quantize(const QuantizeParams& params, cudaStream_t stream) {
  visit_float(params.x.dtype(), [&]<class T>() {
    const Plain<T> source{params.x, params.quantizer.out.width};
    if (params.quantizer.scaling == Scaling::kPerTensor) measure(params.quantizer, source, stream);
    if (has_whole_pieces(params.quantizer.out, params.x)) {
      launch_groups(params.quantizer, stream, Plain<T, true>{source.x, source.width});
    } else {
      launch_groups(params.quantizer, stream, source);
    }
  });
}

TILEWRIGHT_CUDA_ENTRY(quantize, QuantizeParams, quantize)
TILEWRIGHT_CUDA_ENTRY(dequantize, DequantizeParams, launch)

}  // namespace tilewright::cuda
