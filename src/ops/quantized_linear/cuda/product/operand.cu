#include "ops/quantized_linear/cuda/product/operand.cuh"

#include "cuda/elementwise.cuh"

namespace tilewright::cuda {
namespace {

/// From here on, gathering each tile's scales from rows costs more than a pass that transposes
/// them.
constexpr int64_t kTransposingRows = 256;

/// What is copied of a row of x. The copy has all rows' terms, then their scales by group, and then
/// their ids.
struct CopiedRow {
  int64_t term = 0;   ///< Its bytes.
  int64_t bytes = 0;  ///< Of all terms.
  int64_t scales = 0;
  bool has_values;

  CopiedRow(const QuantizedLinearParams& params, bool is_sorted) {
    const Rows& x = params.x;
    const RowScales& given = params.x_scales;
    const int64_t depth = params.weight.depth;
    const int64_t width = depth * size_of(x.dtype());
    const bool splits = x.dtype() == DType::kFloat32;
    has_values = is_sorted || splits || params.weight.order || !x.aligned_to(kVectorBytes) ||
                 (x.count() > 1 && x.even_stride() < width);
    if (has_values) {
      term = round_up(splits ? 2 * depth : width, kSlabBytes);
      bytes = term * (splits ? kFloatTerms : 1);
    }
    const bool transposes =
        given.group_size > 0 && given.row_stride > 1 && x.count() >= kTransposingRows;
    if (given.row_stride != 0 && (has_values || transposes)) {
      scales = given.group_size > 0 ? ceil_div(depth, given.group_size) : 1;
    }
  }
};

constexpr int kVectorsEach = 4;  // In flight together.

/// Copies some vectors of a row of x, with its columns in the weight's order, and a scale.
template <class Source, class T>
struct CopyX {
  static constexpr int kCount = kPerVector<T>;
  std::byte* target;
  float* target_scales;
  int64_t rows;
  int64_t pieces;
  CopiedRow layout;
  Rows x;
  RowScales scales;
  int64_t depth;
  const int* routes;
  const int* route_count;
  int64_t first_token;
  Divisor rows_per_token;
  Integers order;
  int64_t order_step;
  /// With an `order`, the id of each route, counted from `first_route`.
  IntegerGrid ids;
  int64_t first_route;
  Range matrices;
  Guard in_row;

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t piece) const {
    const int route = routes == nullptr ? static_cast<int>(row) : routes[row];
    if (route_count != nullptr && row >= *route_count) return;
    const int64_t token = first_token + route / rows_per_token;
    std::byte* const own = target + row * layout.bytes;
    if (piece < layout.scales) target_scales[piece * rows + row] = scales.at(token, piece);
    const Source* const source = x.row<Source>(token);
    const auto column_of = [&](int turn) { return (piece + turn * pieces) * kCount; };
    Chunk<Source, kCount> chunks[kVectorsEach];
#pragma unroll
    for (int turn = 0; turn < kVectorsEach; ++turn) {
      const int64_t column = column_of(turn);
      if constexpr (std::is_same_v<Source, T>) {
        if (order) {
          chunks[turn] = load_in_order(source, column, route);
          continue;
        }
      }
      chunks[turn] = load_chunk<kCount>(source + column, layout.term == 0 ? 0 : depth - column);
    }
#pragma unroll
    for (int turn = 0; turn < kVectorsEach; ++turn) {
      const int64_t byte = column_of(turn) * sizeof(T);
      if (byte < layout.term) store(own + byte, chunks[turn]);
    }
  }

  TILEWRIGHT_DEVICE void store(std::byte* place, const Chunk<Source, kCount>& chunk) const {
    if constexpr (std::is_same_v<Source, T>) {
      store_chunk(reinterpret_cast<T*>(place), chunk);
    } else {
      Values<kCount> rest = decode(chunk);
#pragma unroll
      for (int term = 0; term < kFloatTerms; ++term) {
        const auto rounded = encode<T>(rest);
        store_chunk(reinterpret_cast<T*>(place + term * layout.term), rounded);
        const auto taken = decode(rounded);
        rest = generate<kCount>([&](int i) { return isfinite(taken[i]) ? rest[i] - taken[i] : 0; });
      }
    }
  }

  TILEWRIGHT_DEVICE Chunk<T, kCount> load_in_order(const T* source, int64_t column,
                                                   int route) const {
    Chunk<T, kCount> chunk{};
    const int64_t id = ids ? ids[first_route + route] : matrices.begin;
    if (column >= depth || (ids && !matrices.contains(id))) return chunk;
    const Integers own = order.moved((id - matrices.begin) * order_step);
    int columns[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) columns[i] = own.narrowed(min(column + i, depth - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool inside = in_row.holds(Range{0, depth}.contains(columns[i]), columns[i]);
      const int byte = i * sizeof(T);
      chunk.words[byte / 4] |= unsigned{source[inside ? columns[i] : 0]} << byte % 4 * 8;
    }
    return chunk;
  }
};

struct RowIds {
  Segments segments;
  int* ids;
};

/// Gives each row of a segment its id, and the others -1. It is one warp.
__global__ void find_row_ids(const __grid_constant__ RowIds work) {
  await_inputs();
  for (int row = lane_index(); row < work.segments.rows; row += kWarp) work.ids[row] = -1;
  SegmentWalk walk(work.segments, kMostRows);
  for (int index = 0;; ++index) {
    __syncwarp();
    const RowTile rows = walk.tile(index);
    if (rows.count == 0) return;
    for (int row = lane_index(); row < rows.count; row += kWarp)
      work.ids[rows.first + row] = rows.matrix;
  }
}

}  // namespace

int64_t copied_row_bytes(const QuantizedLinearParams& params, bool is_sorted) {
  const CopiedRow layout(params, is_sorted);
  return layout.bytes + (layout.scales + (params.weight.order ? 1 : 0)) * size_of(DType::kInt32);
}

ProductOperand operand_of(const StackedProduct& product, const Grouping& grouping,
                          std::byte* scratch, cudaStream_t stream) {
  const QuantizedLinearParams& params = product.first;
  const Rows& x = params.x;
  const int64_t depth = params.weight.depth;
  const int64_t rows_per_token = grouping.gathers ? grouping.rows_per_token : 1;
  const int* const routes = grouping.gathers ? grouping.map.routes : nullptr;
  const CopiedRow layout(params, routes != nullptr);
  ProductOperand operand = {
      {x.row(0), x.count(), depth * size_of(x.dtype()), x.even_stride().value_or(0)},
      x.dtype(),
      1,
      params.x_scales,
      rows_per_token};
  if (!layout.has_values && layout.scales == 0) return operand;

  const int64_t rows = layout.has_values ? grouping.rows : x.count();
  auto* const scales = reinterpret_cast<float*>(scratch + rows * layout.bytes);
  IntegerGrid ids = grouping.route_ids;
  if (params.weight.order && grouping.segments.count > 0 && !ids) {
    auto* const found = reinterpret_cast<int*>(scales + rows * layout.scales);
    launch_kernel(find_row_ids, {.blocks = 1, .threads = kWarp}, stream,
                  RowIds{grouping.segments, found});
    ids = IntegerGrid(Tensor::contiguous(found, DType::kInt32, {rows}));
  }
  const int64_t pieces = std::max(layout.term / kVectorBytes / kVectorsEach, layout.scales);
  const auto copy = [&]<class Source, class T>(Source /*source*/, T /*target*/) {
    for_each_piece(
        rows, pieces, stream,
        CopyX<Source, T>{.target = scratch,
                         .target_scales = scales,
                         .rows = rows,
                         .pieces = pieces,
                         .layout = layout,
                         .x = x,
                         .scales = params.x_scales,
                         .depth = depth,
                         .routes = routes,
                         .route_count = routes == nullptr ? nullptr : grouping.sorted_rows,
                         .first_token = grouping.gathers ? grouping.first_token : 0,
                         .rows_per_token = Divisor(layout.has_values ? rows_per_token : 1),
                         .order = params.weight.order,
                         .order_step = product.steps.order,
                         .ids = ids,
                         .first_route = grouping.map.first_route,
                         .matrices = grouping.segments.matrices,
                         .in_row = Guard(grouping.order_rule)});
  };
  if (x.dtype() == DType::kFloat32) {
    operand.dtype = params.weight.float_dtype;
    operand.terms = kFloatTerms;
    operand.bytes.width = layout.bytes;
    operand.dtype == DType::kBFloat16 ? copy(float{}, BFloat16{}) : copy(float{}, Float16{});
  } else {
    size_of(x.dtype()) == 1 ? copy(std::uint8_t{}, std::uint8_t{})
                            : copy(std::uint16_t{}, std::uint16_t{});
  }
  if (layout.has_values) {
    operand.bytes = {scratch, rows, operand.bytes.width, layout.bytes};
    operand.rows_per_token = 1;
  }
  if (layout.scales > 0) operand.scales = {scales, 1, rows, params.x_scales.group_size};
  return operand;
}

}  // namespace tilewright::cuda
