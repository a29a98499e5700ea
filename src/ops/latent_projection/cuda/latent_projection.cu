#include "cuda/elementwise.cuh"
#include "cuda/scratch.cuh"
#include "ops/latent_projection/cuda/steps.cuh"
#include "ops/quantized_linear/cuda/product/product.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kRowThreads = 512;

/// The product takes each head's rows as a segment, so this first copies them into that order.
struct HeadOrder {
  Rows x;
  int64_t depth;
  int tokens;
  Divisor heads;
  int64_t pieces;  ///< Of a row.
  std::uint16_t* copy;
  int* routes;  ///< The row of x that each is a copy of.
  int* ends;

  HeadOrder(const HeadLinearParams& params, Slab& slab)
      : x(params.product.first.x),
        depth(params.product.first.weight.depth),
        tokens(static_cast<int>(params.tokens)),
        heads(params.heads),
        pieces(std::max<int64_t>(ceil_div(depth, kPiece), 1)),
        copy(slab.take<std::uint16_t>(rows() * pieces * kPiece)),
        routes(slab.take<int>(rows())),
        ends(slab.take<int>(params.heads)) {}

  static int64_t bytes_for(const HeadLinearParams& params) {
    Slab slab;
    [[maybe_unused]] const HeadOrder order(params, slab);
    return slab.used();
  }

  [[nodiscard]] int64_t rows() const { return int64_t{tokens} * heads.value(); }

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const auto route = static_cast<unsigned>(row);
    const int place = route % heads * tokens + route / heads;
    const int64_t column = piece * kPiece;
    store_chunk(copy + place * pieces * kPiece + column,
                load_chunk<kPiece>(x.row<std::uint16_t>(row) + column, depth - column));
    if (piece > 0) return;
    routes[place] = static_cast<int>(route);
    if (row < heads.value()) ends[row] = place + tokens;
  }

  void multiply_by(StackedProduct product, cudaStream_t stream) const {
    product.first.x = Rows(Tensor::contiguous(copy, x.dtype(), {rows(), pieces * kPiece}));
    const Integers segment_ends(Tensor::contiguous(ends, DType::kInt32, {heads.value()}));
    multiply(product,
             {.rows = rows(),
              .segments = {.count = heads.value(),
                           .rows = static_cast<int>(rows()),
                           .ends = segment_ends,
                           .matrices = {0, heads.value()}},
              .map = {.routes = routes, .scatters = true}},
             nullptr, stream);
  }
};

/// The two parts of each head of the queries.
template <class T>
struct SplitQuery {
  HeadOrder plain;
  RotationStep rope;

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    if (piece < plain.pieces) return plain(row, piece);
    rotate_piece<T>(rope, static_cast<unsigned>(row) / plain.heads, row, rope.target.row(row),
                    static_cast<int>(piece - plain.pieces) * kPiece);
  }
};

/// A step with given scales and no norm.
template <class T>
struct QuantizePiece {
  RowStep step;

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const int column = static_cast<int>(piece) * kPiece;
    const RowCoder coder(step.coding, row, 0);
    if (piece == 0) coder.publish(row);
    store_piece(step.target, step.target.row(row), column, step.width,
                codes_of(coder, load_piece<T>(step.x.row(row), column, step.width)));
  }
};

/// One or two steps on each token, with a block each. A rotation comes with the second.
struct RowSteps {
  RowStep steps[2];
  RotationStep rope;
  int count;
  Guard in_cache{"project_latent: `slots` must be below the caches' sizes"};
};

template <class T>
__global__ void __launch_bounds__(kRowThreads) finish_rows(const __grid_constant__ RowSteps work) {
  const unsigned which = blockIdx.x & (work.count - 1);
  const int64_t token = blockIdx.x >> (work.count - 1);
  const RowStep& step = work.steps[which];
  await_inputs();
  BlockRow<T> own(step, token);
  if (std::byte* const row =
          which == 1 ? guarded_row(work.rope.target, token, work.in_cache) : nullptr) {
    // From the last thread down, as those have least else to do.
    const auto threads = static_cast<int>(blockDim.x);
    for (int piece = threads - 1 - static_cast<int>(threadIdx.x); piece * kPiece < work.rope.width;
         piece += threads) {
      rotate_piece<T>(work.rope, token, token, row, piece * kPiece);
    }
  }
  if (std::byte* const row = guarded_row(step.target, token, work.in_cache)) own.finish(row);
}

template <class T>
void launch(const RowSteps& work, cudaStream_t stream) {
  const int64_t width = std::max(work.steps[0].width, work.steps[1].width);
  const unsigned threads =
      std::clamp<unsigned>(team_size_for(ceil_div(width, kPiece)), kWarp, kRowThreads);
  launch_kernel(finish_rows<T>,
                {.blocks = work.steps[0].x.count() * work.count, .threads = threads}, stream, work);
}

template <class T>
void quantize(const RowStep& step, cudaStream_t stream) {
  if (!step.x) return;
  if (!step.coding.scales) return launch<T>({.steps = {step}, .count = 1}, stream);
  for_each_piece(step.x.count(), ceil_div(step.width, kPiece), stream, QuantizePiece<T>{step});
}

template <class T>
void project(const ProjectLatentParams& params, cudaStream_t stream) {
  const int64_t tokens = params.absorb.tokens;
  const int64_t copy_bytes =
      params.quantize_x.x ? 0 : tokens * copied_row_bytes(params.down, false);
  const Scratch scratch(stream,
                        params.scratch_bytes() + HeadOrder::bytes_for(params.absorb) + copy_bytes);
  Slab slab(scratch.data());
  const ProjectLatentParams steps = params.connected(slab);
  const HeadOrder order(steps.absorb, slab);
  quantize<T>(steps.quantize_x, stream);
  multiply({.first = steps.down}, {.rows = tokens}, slab.take<std::byte>(copy_bytes), stream);
  launch<T>({.steps = {steps.query_norm, steps.latent_norm}, .rope = steps.key_rope, .count = 2},
            stream);
  multiply({.first = steps.up}, {.rows = tokens}, nullptr, stream);
  for_each_piece(order.rows(), order.pieces + ceil_div(steps.query_rope.width, kPiece), stream,
                 SplitQuery<T>{order, steps.query_rope});
  order.multiply_by(steps.absorb.product, stream);
  quantize<T>(steps.quantize_query, stream);
}

void project_any(const ProjectLatentParams& params, cudaStream_t stream) {
  params.query_rope.target.dtype() == DType::kBFloat16 ? project<BFloat16>(params, stream)
                                                       : project<Float16>(params, stream);
}

void multiply_heads(const HeadLinearParams& params, cudaStream_t stream) {
  const Scratch scratch(stream, HeadOrder::bytes_for(params));
  Slab slab(scratch.data());
  const HeadOrder order(params, slab);
  for_each_piece(order.rows(), order.pieces, stream, order);
  order.multiply_by(params.product, stream);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(head_linear, HeadLinearParams, multiply_heads)
TILEWRIGHT_CUDA_ENTRY(project_latent, ProjectLatentParams, project_any)

}  // namespace tilewright::cuda
