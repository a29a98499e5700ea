// cuBLASLt does the products. Where it cannot also do the epilogue, it leaves f32 sums in scratch,
// a block of rows at a time, and a kernel of ours finishes them.
#include <optional>

#include "cuda/cublas.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/scratch.cuh"
#include "ops/activation/cuda/activate_chunk.cuh"
#include "ops/linear/cuda/copy_rows.cuh"
#include "ops/linear/cuda/epilogue.cuh"

namespace tilewright::cuda {
namespace {

constexpr int64_t kBlockBytes = 120 << 20;  // Enough rows that reading the weights again is hidden.
constexpr int64_t kRowStep = 128;           // cuBLASLt's tiles.
constexpr int64_t kAlignment = 256;

struct FinishSums {
  static constexpr int kCount = 4;
  LinearParams params;
  Matrix sums;
  int64_t first_row;

  TILEWRIGHT_DEVICE void operator()(int64_t line, int64_t piece) const {
    const Epilogue& epilogue = params.epilogue;
    const int64_t column = piece * kCount;
    const float* const own = static_cast<const float*>(sums.data) + line * sums.stride;
    const auto results = activate_chunk<kCount>(
        column, epilogue.width, epilogue.activation, [&](int64_t index, int64_t present) {
          const auto chunk = load_chunk<kCount>(own + index, present);
          if (!epilogue.bias) return chunk;
          return encode<float>(plus_scaled(decode(chunk), 1.0F, epilogue.bias, 0, index, present));
        });
    store_results(epilogue, first_row + line, column, results, epilogue.width - column);
  }
};

/// `rows` as cuBLASLt takes them, if their strides allow.
std::optional<Matrix> as_matrix(const Rows& rows, int64_t columns) {
  const int64_t size = size_of(rows.dtype());
  const int64_t stride = rows.count() == 1 ? columns : rows.even_stride().value_or(0) / size;
  if (stride < columns) return std::nullopt;
  return Matrix{rows.row(0), rows.dtype(), rows.count(), columns, stride};
}

bool try_in_one_call(const LinearParams& params, cudaStream_t stream) {
  const int64_t depth = params.weight.size(1);
  const DType dtype = params.epilogue.out.dtype();
  const auto out = as_matrix(params.epilogue.out, params.epilogue.width);
  const auto x = as_matrix(params.x, depth);
  const auto weight = as_matrix(Rows(params.weight), depth);
  const auto residual = params.epilogue.residual
                            ? as_matrix(params.epilogue.residual, params.epilogue.width)
                            : Matrix{};
  const bool plain = params.epilogue.activation.activation == Activation::kIdentity &&
                     params.epilogue.activation.gate == Gate::kNone;
  // cuBLASLt rounds to the output's dtype before it adds a residual.
  const bool wide = dtype == DType::kFloat32;
  const bool dtypes_fit =
      (wide || dtype == params.x.dtype()) &&
      (!params.epilogue.residual || (wide && params.epilogue.residual.dtype() == dtype)) &&
      (!params.epilogue.bias ||
       (params.epilogue.bias.dtype() == dtype && params.epilogue.bias.aligned_to(kVectorBytes)));
  if (!(plain && dtypes_fit && depth > 0 && out && x && weight && residual)) return false;
  const Scratch scratch(stream, DenseProduct::kWorkspaceBytes);
  return try_multiply({*out, *x, *weight, params.epilogue.bias.row(0), *residual}, scratch.data(),
                      stream);
}

/// An operand of the product: in place if cuBLASLt can read it there, else copied to scratch.
class Operand {
 public:
  Operand(const Rows& rows, int64_t depth)
      : rows_(rows), depth_(depth), in_place_(as_matrix(rows, depth)) {}

  [[nodiscard]] int64_t scratch_bytes(int64_t count) const {
    return in_place_ ? 0 : round_up(count * depth_ * size_of(rows_.dtype()), kAlignment);
  }

  Matrix part(Range range, std::byte* scratch, cudaStream_t stream) const {
    const DType dtype = rows_.dtype();
    if (in_place_) return {rows_.row(range.begin), dtype, range.size(), depth_, in_place_->stride};
    copy_rows(Rows(Tensor::contiguous(scratch, dtype, {range.size(), depth_})), rows_, range,
              depth_, stream);
    return {scratch, dtype, range.size(), depth_, depth_};
  }

 private:
  Rows rows_;
  int64_t depth_;
  std::optional<Matrix> in_place_;
};

void multiply_in_blocks(const LinearParams& params, cudaStream_t stream) {
  const int64_t rows = params.epilogue.out.count();
  const int64_t channels = params.weight.size(0);
  const int64_t depth = params.weight.size(1);
  const int64_t stride = round_up(channels, kAlignment / sizeof(float));
  const int64_t row_bytes = stride * sizeof(float);
  const int64_t most = std::max<int64_t>(kBlockBytes / row_bytes, 1);
  const int64_t block = std::min(rows, most > kRowStep ? round_down(most, kRowStep) : most);

  const Operand x(params.x, depth);
  const Operand weight(Rows(params.weight), depth);
  const int64_t sums_start = DenseProduct::kWorkspaceBytes;
  const int64_t x_start = sums_start + block * row_bytes;
  const int64_t weight_start = x_start + x.scratch_bytes(block);
  const Scratch scratch(stream, weight_start + weight.scratch_bytes(channels));

  DenseProduct product{.weight = weight.part({0, channels}, scratch.data() + weight_start, stream)};
  for (int64_t first = 0; first < rows; first += block) {
    const Range part = {first, std::min(first + block, rows)};
    product.x = x.part(part, scratch.data() + x_start, stream);
    product.out = {scratch.data() + sums_start, DType::kFloat32, part.size(), channels, stride};
    if (depth == 0) {
      check(cudaMemsetAsync(product.out.data, 0, part.size() * row_bytes, stream));
    } else if (!try_multiply(product, scratch.data(), stream)) {
      throw Error("cuBLASLt has no kernel for these shapes");
    }
    for_each_piece(part.size(), ceil_div(params.epilogue.width, FinishSums::kCount), stream,
                   FinishSums{params, product.out, first});
  }
}

void launch(const LinearParams& params, cudaStream_t stream) {
  if (!try_in_one_call(params, stream)) multiply_in_blocks(params, stream);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(linear, LinearParams, launch)

}  // namespace tilewright::cuda
