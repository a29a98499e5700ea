#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "ops/quantize/cuda/quantize_group.cuh"
#include "ops/routing/params.h"

namespace tilewright::cuda {
namespace {

/// `PermutedRows` with its indices guarded.
class Source {
 public:
  Source(const PermutedRows& rows, const char* rule)
      : rows_(rows), routes_(rows.routes), in_range_(rule) {
    if (rows.route_count() > std::numeric_limits<int>::max()) {
      throw ValueError("too many rows for a GPU");
    }
  }

  /// Negative for padding.
  [[nodiscard]] TILEWRIGHT_DEVICE int route_at(int64_t position) const {
    const int64_t route = rows_.order[position];
    return in_range_.holds(route < rows_.route_count(), route) && route >= 0 ? route : -1;
  }

  template <class T>
  [[nodiscard]] TILEWRIGHT_DEVICE const T* row_of(int route) const {
    return rows_.x.row<T>(route / routes_);
  }

 private:
  PermutedRows rows_;
  Divisor routes_;
  Guard in_range_;
};

/// Each row of x is read once for each of its routes. So all positions take one slice of the
/// columns before the next, and L2 keeps that much of x.
constexpr int64_t kCachedBytes = 16 << 20;
constexpr int64_t kLeastSliceBytes = 512;

/// A thread copies a few vectors, each a share of the slice apart, which hides the wait for its
/// route.
template <bool kWhole>
struct Copy {
  static constexpr int kVectors = 4;
  Rows out;
  Source source;
  Divisor positions;
  int64_t row_bytes;
  int64_t step;

  TILEWRIGHT_DEVICE void operator()(int64_t slice_of_row, int64_t piece) const {
    const int position = slice_of_row % positions;
    const int64_t first = slice_of_row / positions * step * kVectors + piece * kVectorBytes;
    const int route = source.route_at(position);
    const auto* const row = source.row_of<std::uint8_t>(max(route, 0));
    auto* const target = out.row<std::uint8_t>(position);
    Chunk<std::uint8_t, kVectorBytes> chunks[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int64_t byte = first + i * step;
      if (route < 0 || byte >= row_bytes) continue;
      chunks[i] = load_chunk<kVectorBytes>(row + byte, whole_if<kWhole>(row_bytes - byte));
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int64_t byte = first + i * step;
      if (byte >= row_bytes) continue;
      if constexpr (kWhole) {
        __stcs(reinterpret_cast<uint4*>(target + byte), bits_as<uint4>(chunks[i]));
      } else {
        store_chunk(target + byte, chunks[i], row_bytes - byte);
      }
    }
  }
};

void launch(const PermuteRowsParams& params, cudaStream_t stream) {
  const Source source(params.source, "permute_rows: `order` must name routes of `x`");
  const auto cached = static_cast<int64_t>(
      std::bit_floor<std::uint64_t>(kCachedBytes / std::max<int64_t>(params.source.x.count(), 1)));
  const int64_t slice = std::min(params.row_bytes, std::max(cached, kLeastSliceBytes));
  const int64_t pieces = ceil_div(slice, int64_t{Copy<true>::kVectors} * kVectorBytes);
  const int64_t slices = params.out.count() * ceil_div(params.row_bytes, slice);
  if (slices > std::numeric_limits<int>::max()) throw ValueError("too many rows for a GPU");
  const auto run = [&]<bool kWhole>() {
    for_each_piece(slices, pieces, stream,
                   Copy<kWhole>{params.out, source, Divisor(params.out.count()), params.row_bytes,
                                pieces * kVectorBytes});
  };
  const bool whole = params.row_bytes % kVectorBytes == 0 && params.out.aligned_to(kVectorBytes) &&
                     params.source.x.aligned_to(kVectorBytes);
  whole ? run.operator()<true>() : run.operator()<false>();
}

template <class T, bool kAligned>
struct Smoothed {
  static constexpr bool kWhole = kAligned;
  PermuteQuantizeParams params;
  Source source{params.source, "permute_quantize: `order` must name routes of `x`"};
  Guard has_factors{"permute_quantize: `ids` must name rows of `factors`"};

  TILEWRIGHT_DEVICE Piece operator()(int64_t position, int64_t column) const {
    const int route = source.route_at(position);
    if (route < 0) return {};
    const int64_t count = params.quantizer.out.width - column;
    const auto chunk =
        load_chunk<kPiece>(source.row_of<T>(route) + column, whole_if<kWhole>(count));
    if (!params.smooths()) return decode(chunk);
    const float factor = params.factor != nullptr ? *params.factor : 1.0F;
    const float offset = params.offset != nullptr ? *params.offset : 0.0F;
    Piece factors = generate<kPiece>([&](int /*i*/) { return factor; });
    if (params.factors || params.ids) {
      const int64_t row = params.factor_row(route);
      const bool known = Range{0, params.factors.count()}.contains(row);
      if (!has_factors.holds(known, row + params.first_expert)) return {};
      factors = decode(load_chunk<kPiece>(params.factors.row<float>(row) + column, count));
    }
    const Piece values = decode(chunk);
    return generate<kPiece>([&](int i) { return fmaf(values[i], factors[i], offset); });
  }
};

void launch(const PermuteQuantizeParams& params, cudaStream_t stream) {
  visit_float(params.source.x.dtype(), [&]<class T>() {
    if (has_whole_pieces(params.quantizer.out, params.source.x)) {
      launch_groups(params.quantizer, stream, Smoothed<T, true>{params});
    } else {
      launch_groups(params.quantizer, stream, Smoothed<T, false>{params});
    }
  });
}

struct Unsort {
  UnsortRoutesParams params;
  Guard fits{"unsort_routes: `total` must stay within `order` and `block_experts`"};

  TILEWRIGHT_DEVICE void operator()(int64_t /*row*/, int64_t position) const {
    const int64_t total = params.total[0];
    if (fits.holds(total >= 0 && total <= params.room(), total) && position < total) {
      params.unsort(position);
    }
  }
};

void launch(const UnsortRoutesParams& params, cudaStream_t stream) {
  for_each_piece(1, std::max<int64_t>(params.room(), 1), stream, Unsort{params});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(unsort_routes, UnsortRoutesParams, launch)
TILEWRIGHT_CUDA_ENTRY(permute_rows, PermuteRowsParams, launch)
TILEWRIGHT_CUDA_ENTRY(permute_quantize, PermuteQuantizeParams, launch)

}  // namespace tilewright::cuda
