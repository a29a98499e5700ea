// Picks the engine for a weight and an x, and launches the product.
#include "ops/quantized_linear/cuda/product/product.cuh"

#include <algorithm>

#include "ops/quantized_linear/cuda/product/direct_readers.cuh"
#include "ops/quantized_linear/cuda/product/plan.cuh"
#include "ops/quantized_linear/cuda/product/strip_kernels.cuh"

namespace tilewright::cuda {
namespace {

using enum WeightCode;

constexpr int64_t kShortDepth = 512;

/// Whether no group ends inside a run of `period` inputs.
bool groups_fit(const WeightView& weight, int period) {
  return weight.group_count == 1 || weight.group_size % period == 0;
}

/// If not, the end of a packed row keeps its order.
bool has_whole_vectors(const WeightView& weight) { return weight.codes.width % kVectorBytes == 0; }

std::optional<int> direct_reader_for(const StagedWeight& weight) {
  const WeightView& view = weight.view;
  const bool packed = view.format == WeightFormat::kPacked;
  const bool nibbles = bits_of(view.code) == 4;
  if (weight.is_irregular || (packed && nibbles && !has_whole_vectors(view))) {
    return std::nullopt;
  }
  const auto fits = [&](const DirectReader& reader) {
    return reader.format == (packed && !nibbles ? WeightFormat::kRows : view.format) &&
           reader.code == (view.code == kUInt8 ? kInt8 : view.code) &&
           groups_fit(view, reader.period);
  };
  const auto* const found = std::ranges::find_if(kDirectReaders, fits);
  if (found == kDirectReaders.end()) return std::nullopt;
  return static_cast<int>(found - kDirectReaders.begin());
}

/// Whether an 8-bit x needs `MaskingEngine`.
bool needs_masks(const WeightView& weight) {
  return is_ggml(weight.code) || weight.offsets || !groups_fit(weight, kRunInputs);
}

struct Engine {
  ProductKernels kernels;
  EngineCosts costs;
};

/// Also fills in what only that engine reads of `call`.
Engine choose_engine(DType operand, ProductCall& call) {
  const WeightView& weight = call.weight.view;
  if (is_in_strips(weight.format)) {
    return {strip_kernels(operand), {static_cast<int>(size_of(operand)), 400, false}};
  }
  if (weight.code == kFloat) return {in_place_kernels(operand), {2, 300, false}};
  if (size_of(operand) == 2) {
    const std::optional<int> reader = direct_reader_for(call.weight);
    if (!reader) return {run_kernels(operand, call.weight), {2, 2400, true}};
    call.reader = *reader;
    const int family =
        static_cast<int>(std::ranges::upper_bound(kFamilyStarts, *reader) - kFamilyStarts.begin()) -
        1;
    return {operand == DType::kBFloat16 ? direct_kernels(BFloat16{}, family)
                                        : direct_kernels(Float16{}, family),
            {2, bits_of(weight.code) == 4 ? 750 : 1000, false}};
  }
  call.unit = weight.unit;

  const int64_t x_group_size = call.x_scales.group_size;
  const bool whole_pieces = groups_fit(weight, kPieceInputs) && x_group_size % kPieceInputs == 0;
  // What the tensor cores cut from fp8 sums evens out only over many inputs.
  const bool is_short = operand == DType::kFloat8E4M3 && weight.depth < kShortDepth;
  call.period = whole_pieces && !is_short && !call.weight.is_irregular ? kPieceInputs : kRunInputs;
  if (call.weight.is_irregular) return {masking_kernels(operand), {1, 4000, true}};
  const bool exact = operand == DType::kInt8 && weight.group_count == 1 && x_group_size == 0;
  // Only the copy engine's writes reach the tensor cores without a fence.
  if (is_operand(weight) && call.weight.windows[kCodes].has_map && call.period == kPieceInputs &&
      (exact || operand != DType::kInt8)) {
    return {in_place_kernels(operand), {1, 300, false}};
  }
  if (!exact && call.period == kPieceInputs && weight.code == kUInt4 && has_whole_vectors(weight) &&
      weight.format == WeightFormat::kPacked) {
    return {nibble_kernels(), {1, 800, false}};
  }
  return {exact ? exact_kernels() : promoting_kernels(operand), {1, 2400, true}};
}

/// The stride of rows whose every four elements are one aligned access, or -1.
int plain_stride(const Rows& rows) {
  const int64_t stride = rows.even_stride().value_or(-1);
  const bool fits =
      Range{0, kMostRows}.contains(stride) && rows.aligned_to(4 * size_of(rows.dtype()));
  return fits ? static_cast<int>(stride) : -1;
}

void choose_epilogue(ProductCall& call) {
  Epilogue& epilogue = call.epilogue;
  const Rows& residual = epilogue.residual;
  const bool is_linear = epilogue.activation.activation == Activation::kIdentity &&
                         epilogue.activation.gate == Gate::kNone;
  call.rows.weighs_sums |= is_linear && !epilogue.bias;
  if (!residual) epilogue.residual_scale = 0;
  call.out_stride = plain_stride(epilogue.out);
  call.residual_stride = plain_stride(residual);
  call.has_plain_rows =
      call.out_stride >= 0 &&
      (!residual || (residual.dtype() == epilogue.out.dtype() && call.residual_stride >= 0));
  call.is_linear = is_linear && (!call.rows.weights || call.rows.weighs_sums);
  call.rounds_first = call.has_plain_rows && call.is_linear && !residual &&
                      call.weight_sums.count() == 0 && size_of(epilogue.out.dtype()) == 2 &&
                      epilogue.out.aligned_to(kVectorBytes);
  call.plain_out = epilogue.out.row(0);
  call.plain_residual = call.has_plain_rows && residual ? residual.row(0) : nullptr;
}

void launch(ProductCall& call, const ProductPlan& plan, const ProductOperand& x,
            const ProductShape& shape, cudaStream_t stream) {
  const int tokens = plan.kernel.tokens;
  call.schedule = plan.schedule;
  call.schedule.rows_per_token = Divisor(x.rows_per_token);
  call.memory = plan.memory;
  call.is_read_once = shape.rows <= tokens * std::max<int64_t>(shape.segments / 2, 1);
  if (shape.stages > 0) {
    const Box box = {tokens / bands_in_tile(tokens) / plan.schedule.sharers, kSlabBytes, true};
    const std::optional<CUtensorMap> map = describe_matrices(x.bytes, box);
    if (!map) throw Error("the copy engine cannot read `x`");
    call.x_map = *map;
  }
  launch_kernel(plan.kernel.function, plan.grid, stream, call);
}

}  // namespace

void multiply(const StackedProduct& product, const Grouping& grouping, std::byte* scratch,
              cudaStream_t stream) {
  const QuantizedLinearParams& params = product.first;
  const Segments& segments = grouping.segments;
  const ProductOperand x = operand_of(product, grouping, scratch, stream);
  ProductCall call{
      .weight = StagedWeight(
          params.weight, kTileParts, size_of(x.dtype) == 1 && needs_masks(params.weight),
          grouping.groups_rule, std::max<int64_t>(segments.matrices.size(), 1), product.steps),
      .segments = segments,
      .rows = grouping.map,
      .epilogue = params.epilogue,
      .x_scales = x.scales,
      .x_group_size = Divisor(std::max<int64_t>(x.scales.group_size, 1)),
      .x_zeros = params.x_zeros,
      .weight_sums = params.weight_sums,
      .product_scale = params.product_scale,
      .unit = 1.0F};
  call.weight_stages = Divisor(std::max(call.weight.stages(), 1));
  const Engine engine = choose_engine(x.dtype, call);
  choose_epilogue(call);
  ProductShape shape = {
      .rows = grouping.rows,
      .segments = std::min<int64_t>(segments.count, grouping.rows),
      .channel_tiles = {0, Schedule::channel_tiles(params.epilogue.width,
                                                   params.epilogue.activation.gate)},
      .stages = call.weight.stages() * x.terms};
  if (const Range columns = grouping.columns; !columns.empty()) {
    shape.channel_tiles = {columns.begin / kTileChannels, ceil_div(columns.end, kTileChannels)};
  }
  const auto [first, second] = plan_product(call, shape, engine.kernels, engine.costs);
  launch(call, first, x, shape, stream);
  if (second) launch(call, *second, x, shape, stream);
}

}  // namespace tilewright::cuda
