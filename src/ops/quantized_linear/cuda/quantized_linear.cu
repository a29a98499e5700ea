// Picks the engine for a weight and an x, and launches the product.
#include "cuda/elementwise.cuh"
#include "cuda/scratch.cuh"
#include "ops/quantized_linear/cuda/product/direct_readers.cuh"
#include "ops/quantized_linear/cuda/product/plan.cuh"

namespace tilewright::cuda {
namespace {

using enum WeightCode;

constexpr int64_t kShortDepth = 512;
constexpr const char* kGroupsRule = "quantized_linear: `groups` must be below the number of groups";

/// Copies x to aligned rows, with its columns in the weight's order.
template <class T>
struct ArrangeX {
  static constexpr int kCount = kPerVector<T>;
  std::byte* target;
  int64_t stride;
  Rows x;
  int64_t depth;
  Integers order;
  Guard in_row{"quantized_linear: `order` must stay within the columns of `x`"};

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const T* const source = x.row<T>(row);
    int columns[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto input = static_cast<int>(min(piece * kCount + i, depth - 1));
      columns[i] = order ? order.narrowed(input) : input;
    }
    Chunk<T, kCount> chunk{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool inside = in_row.holds(Range{0, depth}.contains(columns[i]), columns[i]);
      const int byte = i * sizeof(T);
      chunk.words[byte / 4] |= unsigned{source[inside ? columns[i] : 0]} << byte % 4 * 8;
    }
    store_chunk(reinterpret_cast<T*>(target + row * stride) + piece * kCount, chunk);
  }
};

/// Whether no group ends inside a run of `period` inputs.
bool groups_fit(const WeightView& weight, int period) {
  return weight.group_count == 1 || weight.group_size % period == 0;
}

std::optional<int> direct_reader_for(const StagedWeight& weight) {
  const WeightView& view = weight.view;
  const bool packed = view.format == WeightFormat::kPacked;
  const bool nibbles = bits_of(view.code) == 4;
  if (weight.is_irregular || (packed && nibbles && view.codes.width % kVectorBytes != 0)) {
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
  return {exact ? exact_kernels() : promoting_kernels(operand), {1, 2400, true}};
}

void choose_epilogue(ProductCall& call) {
  const Epilogue& epilogue = call.epilogue;
  const auto stride = epilogue.out.even_stride();
  call.is_plain = epilogue.activation.activation == Activation::kIdentity &&
                  epilogue.activation.gate == Gate::kNone && !epilogue.residual && stride &&
                  size_of(epilogue.out.dtype()) == 2 && epilogue.out.aligned_to(sizeof(uint2));
  call.plain_out = epilogue.out.row(0);
  call.out_stride = stride.value_or(0);
}

void launch(const QuantizedLinearParams& params, cudaStream_t stream) {
  const Rows& x = params.x;
  const int64_t element = size_of(x.dtype());
  ProductCall call{.weight = StagedWeight(params.weight, kTileParts,
                                          element == 1 && needs_masks(params.weight), kGroupsRule),
                   .epilogue = params.epilogue,
                   .x_scales = params.x_scales,
                   .x_group_size = Divisor(std::max<int64_t>(params.x_scales.group_size, 1)),
                   .x_zeros = params.x_zeros,
                   .weight_sums = params.weight_sums,
                   .product_scale = params.product_scale,
                   .unit = 1.0F};
  const Engine engine = choose_engine(x.dtype(), call);
  choose_epilogue(call);
  const ProductPlan plan = plan_product(params, call.weight, engine.kernels, engine.costs);
  call.schedule = plan.schedule;
  call.memory = plan.memory;
  call.is_read_once = x.count() <= plan.kernel.tokens;

  const int64_t depth = params.weight.depth;
  const Box box = {plan.kernel.tokens / plan.schedule.sharers, kSlabBytes, true};
  std::optional<CUtensorMap> map;
  if (const auto stride = x.even_stride();
      stride && !params.weight.order && x.aligned_to(kVectorBytes)) {
    map = describe_matrix(x.row(0), x.count(), depth * element, *stride, box);
  }
  std::optional<Scratch> scratch;
  if (!map && depth > 0) {
    const int64_t stride = round_up(depth * element, kVectorBytes);
    std::byte* const copy = scratch.emplace(stream, x.count() * stride).data();
    const auto arrange = [&]<class T>(T /*bits*/) {
      for_each_piece(x.count(), stride / kVectorBytes, stream,
                     ArrangeX<T>{copy, stride, x, depth, params.weight.order});
    };
    element == 1 ? arrange(std::uint8_t{}) : arrange(std::uint16_t{});
    map = describe_matrix(copy, x.count(), depth * element, stride, box);
    if (!map) throw Error("the copy engine cannot read `x`");
  }
  call.x_map = map.value_or(CUtensorMap{});
  launch_kernel(plan.kernel.function, plan.grid, stream, call);
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(quantized_linear, QuantizedLinearParams, launch)

}  // namespace tilewright::cuda
