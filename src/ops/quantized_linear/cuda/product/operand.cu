#include "ops/quantized_linear/cuda/product/operand.cuh"

#include "cuda/elementwise.cuh"

namespace tilewright::cuda {
namespace {

/// The parts of a row of the copy, in bytes. Each starts at a whole vector.
struct CopiedRow {
  int64_t term;
  int64_t scales;
  int64_t bytes;
  int scale_count;

  explicit CopiedRow(const QuantizedLinearParams& params) {
    const int64_t depth = params.weight.depth;
    const bool splits = params.x.dtype() == DType::kFloat32;
    const RowScales& given = params.x_scales;
    term = splits ? round_up(2 * depth, kSlabBytes)
                  : round_up(depth * size_of(params.x.dtype()), kVectorBytes);
    scales = term * (splits ? kFloatTerms : 1);
    scale_count = given.row_stride == 0 ? 0 : 1;
    if (scale_count > 0 && given.group_size > 0)
      scale_count = static_cast<int>(ceil_div(depth, given.group_size));
    // Rows that start with a cache line take the copy engine half as many.
    bytes = round_up(scales + scale_count * sizeof(float), kSlabBytes);
  }
};

/// Copies a vector of a row of x, with its columns in the weight's order, and a scale.
template <class Source, class T>
struct CopyX {
  static constexpr int kCount = kPerVector<T>;
  std::byte* target;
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
    if (piece < layout.scale_count) {
      reinterpret_cast<float*>(own + layout.scales)[piece] = scales.at(token, piece);
    }
    if (depth == 0) return;
    const Source* const source = x.row<Source>(token);
    const int64_t column = piece * kCount;
    if constexpr (std::is_same_v<Source, T>) {
      store_chunk(reinterpret_cast<T*>(own) + column,
                  order ? load_in_order(source, column, route)
                        : load_chunk<kCount>(source + column, depth - column));
    } else {
      Values<kCount> rest = decode(load_chunk<kCount>(source + column, depth - column));
#pragma unroll
      for (int term = 0; term < kFloatTerms; ++term) {
        const auto rounded = encode<T>(rest);
        store_chunk(reinterpret_cast<T*>(own + term * layout.term) + column, rounded);
        const auto taken = decode(rounded);
        rest = generate<kCount>([&](int i) { return isfinite(taken[i]) ? rest[i] - taken[i] : 0; });
      }
    }
  }

  TILEWRIGHT_DEVICE Chunk<T, kCount> load_in_order(const T* source, int64_t column,
                                                   int route) const {
    Chunk<T, kCount> chunk{};
    const int64_t id = ids ? ids[first_route + route] : matrices.begin;
    if (ids && !matrices.contains(id)) return chunk;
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
  const Rows& x = params.x;
  const int64_t width = params.weight.depth * size_of(x.dtype());
  const bool in_place = !is_sorted && !params.weight.order && x.dtype() != DType::kFloat32 &&
                        x.aligned_to(kVectorBytes) && (x.count() == 1 || x.even_stride() >= width);
  return in_place ? 0 : CopiedRow(params).bytes + (params.weight.order ? sizeof(int) : 0);
}

ProductOperand operand_of(const StackedProduct& product, const Grouping& grouping,
                          std::byte* scratch, cudaStream_t stream) {
  const QuantizedLinearParams& params = product.first;
  const Rows& x = params.x;
  const int64_t depth = params.weight.depth;
  const int64_t rows_per_token = grouping.gathers ? grouping.rows_per_token : 1;
  const int* const routes = grouping.gathers ? grouping.map.routes : nullptr;
  if (copied_row_bytes(params, routes != nullptr) == 0 && x.dtype() != DType::kFloat32) {
    return {{x.row(0), x.count(), depth * size_of(x.dtype()), x.even_stride().value_or(0)},
            x.dtype(),
            1,
            params.x_scales,
            rows_per_token};
  }

  const CopiedRow layout(params);
  IntegerGrid ids = grouping.route_ids;
  if (params.weight.order && grouping.segments.count > 0 && !ids) {
    auto* const found = reinterpret_cast<int*>(scratch + grouping.rows * layout.bytes);
    launch_kernel(find_row_ids, {.blocks = 1, .threads = kWarp}, stream,
                  RowIds{grouping.segments, found});
    ids = IntegerGrid(Tensor::contiguous(found, DType::kInt32, {grouping.rows}));
  }
  const auto copy = [&]<class Source, class T>(Source /*source*/, T /*target*/) {
    for_each_piece(
        grouping.rows, std::max<int64_t>(layout.term / kVectorBytes, layout.scale_count), stream,
        CopyX<Source, T>{scratch, layout, x, params.x_scales, depth, routes, grouping.sorted_rows,
                         grouping.gathers ? grouping.first_token : 0, Divisor(rows_per_token),
                         params.weight.order, product.steps.order, ids, grouping.map.first_route,
                         grouping.segments.matrices, Guard(grouping.order_rule)});
  };
  ProductOperand operand = {{scratch, grouping.rows, depth * size_of(x.dtype()), layout.bytes},
                            x.dtype(),
                            1,
                            params.x_scales,
                            1};
  if (x.dtype() == DType::kFloat32) {
    operand.dtype = params.weight.float_dtype;
    operand.terms = kFloatTerms;
    operand.bytes.width = layout.scales;
    operand.dtype == DType::kBFloat16 ? copy(float{}, BFloat16{}) : copy(float{}, Float16{});
  } else {
    size_of(x.dtype()) == 1 ? copy(std::uint8_t{}, std::uint8_t{})
                            : copy(std::uint16_t{}, std::uint16_t{});
  }
  if (layout.scale_count > 0) {
    operand.scales = {reinterpret_cast<const float*>(scratch + layout.scales),
                      layout.bytes / static_cast<int64_t>(sizeof(float)), 1,
                      params.x_scales.group_size};
  }
  return operand;
}

}  // namespace tilewright::cuda
