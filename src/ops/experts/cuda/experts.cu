// Each round of tokens is sorted by expert, goes through both products, and is summed by token.
#include "ops/experts/input_codes.h"
#include "ops/grouped_linear/cuda/rounds.cuh"
#include "ops/quantize/cuda/quantize.cuh"
#include "ops/routing/cuda/routing.cuh"

namespace tilewright::cuda {
namespace {

constexpr int64_t kFewRoutes = 8192;

/// A projection whose x may have to be quantised first.
class Projection {
 public:
  Projection(const MixExpertsParams& params, const StackedProduct& product)
      : product_(product),
        quantizes_(params.x_code != InputCode::kNone),
        form_(params, product.first.weight.depth),
        codes_{form_.dtype, form_.width} {
    product_.first.x = params.x;
    if (quantizes_) form_.attach(product_.first, codes_.at(nullptr, 1), nullptr, true);
  }

  /// The scratch for each row of its input, and for each row that it gathers from those.
  [[nodiscard]] int64_t input_bytes() const {
    return quantizes_ ? codes_.row_bytes() + form_.groups * size_of(DType::kFloat32) : 0;
  }
  [[nodiscard]] int64_t copy_bytes(bool is_sorted) const {
    return copied_row_bytes(product_.first, is_sorted);
  }

  void load(const Rows& x, std::byte* input, cudaStream_t stream) {
    product_.first.x = x;
    if (!quantizes_) return;
    auto* const scales = reinterpret_cast<float*>(input + x.count() * codes_.row_bytes());
    quantize({form_.attach(product_.first, codes_.at(input, x.count()), scales, true), x}, stream);
  }

  void run(const Rows& out, const Grouping& grouping, std::byte* copy, cudaStream_t stream) {
    product_.first.epilogue.out = out;
    multiply(product_, grouping, copy, stream);
  }

 private:
  StackedProduct product_;
  bool quantizes_;
  InputCodes form_;
  ScratchRows codes_;
};

Rows from_column(const Rows& rows, int64_t column) {
  return rows.moved(column * size_of(rows.dtype()));
}

/// `x` has two dimensions.
Rows rows_of(const Rows& x, Range tokens, int64_t width) {
  Tensor part = Tensor::contiguous(x.row(tokens.begin), x.dtype(), {tokens.size(), width});
  part.strides[0] = x.even_stride().value_or(0) / size_of(x.dtype());
  return Rows(part);
}

void launch(const MixExpertsParams& params, cudaStream_t stream) {
  const int64_t width = params.up.first.weight.depth;
  CombineRoutesParams sum{.out = params.out,
                          .weights = params.weighs_inputs ? Rows{} : params.route_weights,
                          .tokens = {0, params.x.count()},
                          .routes = params.routes,
                          .width = width};
  if (params.routes == 0) return combine_routes(sum, stream, {params.residual});

  const GroupsView groups{
      .ids = params.ids, .rows_per_token = params.routes, .matrices = params.experts};
  Rounds rounds(groups, params.ids.count(),
                {"mix_experts: `ids` must be below the number of experts"}, params.first_expert);
  Projection up(params, params.up);
  Projection down(params, params.down);
  const ScratchRows inner = {params.x.dtype(), params.down.first.weight.depth};
  // The f32 results of many routes come in two halves, so that they take no more room than their x.
  const int64_t half = round_up(ceil_div(width, 2), 2 * kTileChannels);
  const ScratchRows outer = {DType::kFloat32,
                             params.ids.count() > kFewRoutes ? std::min(half, width) : width};
  // The results take the place of the gathered x, and the second input that of the first.
  const int64_t outer_bytes = std::max(up.copy_bytes(rounds.sorts()), outer.row_bytes());
  const int64_t input_bytes =
      std::max(ceil_div(up.input_bytes(), params.routes), down.input_bytes());
  ScratchLayout layout;
  const int64_t most = rounds.reserve(layout, outer_bytes + input_bytes + inner.row_bytes());
  const int64_t outer_start = layout.add(most * outer_bytes);
  const int64_t input_start = layout.add(most * input_bytes);
  const int64_t inner_start = layout.add(most * inner.row_bytes());
  const Scratch scratch(stream, layout.bytes());
  std::byte* const input = scratch.data() + input_start;

  for (int64_t round = 0; round < rounds.count(); ++round) {
    const Grouping grouping = without_scatter(rounds.start(round, scratch.data(), stream));
    const Rows activations = inner.at(scratch.data() + inner_start, grouping.rows);
    const Rows results = outer.at(scratch.data() + outer_start, grouping.rows);
    sum.tokens = {grouping.first_token, grouping.first_token + grouping.rows / params.routes};

    Grouping from_tokens = grouping;
    from_tokens.first_token = 0;
    from_tokens.map.weights = params.weighs_inputs ? params.route_weights : Rows{};
    from_tokens.map.weighs_sums = true;
    up.load(rows_of(params.x, sum.tokens, width), input, stream);
    up.run(activations, from_tokens, results.row(0), stream);
    down.load(activations, input, stream);

    LayerTerms layer;
    if (rounds.sorts()) {
      sum.positions = IntegerGrid(
          Tensor::contiguous(rounds.positions(scratch.data()), DType::kInt32, {grouping.rows}));
    } else {
      layer.unsorted = {params.ids, {0, grouping.rows}, grouping.segments.matrices};
    }
    Grouping part = without_gather(grouping);
    for (int64_t first = 0; first < width; first += outer.width) {
      part.columns = {first, std::min(first + outer.width, width)};
      down.run(from_column(results, -first), part, nullptr, stream);
      sum.out = from_column(params.out, first);
      sum.rows = results;
      sum.width = part.columns.size();
      if (params.residual) layer.residual = from_column(params.residual, first);
      combine_routes(sum, stream, layer);
    }
  }
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(mix_experts, MixExpertsParams, launch)

}  // namespace tilewright::cuda
