// A team of threads quantises one group. Each thread keeps a piece of it in registers while the
// team finds its extent. The rest of a longer group is fetched again.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/divisor.cuh"
#include "cuda/team.cuh"
#include "ops/quantize/steps.h"

namespace tilewright::cuda {

/// The values of one thread, whose 8-bit codes fill a vector.
inline constexpr int kPiece = kVectorBytes;
using Piece = Values<kPiece>;

/// The groups that rows with a static scale are cut into.
inline constexpr int64_t kRunLength = kMinThreads * kPiece;

inline unsigned team_size_for(const Codes& codes) {
  return team_size_for(ceil_div(codes.group_size, kPiece));
}

/// Whether the groups of `out`, and of the `x` that they come from, are whole, aligned pieces.
inline bool has_whole_pieces(const Codes& out, const Rows& x) {
  return out.width % kPiece == 0 && out.group_size % kPiece == 0 && !out.is_4_bit() &&
         out.rows.aligned_to(kVectorBytes) && x.aligned_to(kVectorBytes);
}

/// Takes in the first `count` values of `piece`, which are at least one.
TILEWRIGHT_DEVICE void include(Extent<float>& extent, Piece piece, int64_t count) {
  if (count < kPiece) {
    piece =
        generate<kPiece>([&](int i) { return i < static_cast<int>(count) ? piece[i] : piece[0]; });
  }
#pragma unroll
  for (const float value : piece.values) extent.include({value, value});
}

/// The step for all that the threads of a team have seen. One that `stores` writes its scale and
/// zero.
TILEWRIGHT_DEVICE Step<float> choose_step(const Quantizer& quantizer, int64_t row, int64_t group,
                                          const Extent<float>& own, unsigned team, bool stores) {
  const Codes& out = quantizer.out;
  const auto stored = [&](float scale) {
    return visit_float(out.scales.dtype, [&]<class T>() {
      const T narrow(scale);
      if (stores) out.scales.at<T>(row, group) = narrow;
      return static_cast<float>(narrow);
    });
  };
  const float high = combine_team(out.zeros ? own.high : own.amax(), team,
                                  [](float a, float b) { return fmaxf(a, b); });
  if (!out.zeros) return symmetric_step(quantizer, high, stored);
  const float low = combine_team(own.low, team, [](float a, float b) { return fminf(a, b); });
  const Step<float> step = asymmetric_step(quantizer, Extent<float>{low, high}, stored);
  if (stores) out.set_zero(row, group, step.zero);
  return step;
}

/// The low bytes of four floats.
TILEWRIGHT_DEVICE unsigned low_bytes(float a, float b, float c, float d) {
  return __byte_perm(__byte_perm(__float_as_uint(a), __float_as_uint(b), 0x40),
                     __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x40), 0x5410);
}

/// Writes the first `count` codes of `piece`.
template <bool kWhole>
TILEWRIGHT_DEVICE void write_codes(const Quantizer& quantizer, int64_t row, int64_t column,
                                   int64_t count, const Piece& piece, const Step<float>& step) {
  // Unlike `*`, this product cannot fuse with an addition after it.
  const bool divides = quantizer.formula == Formula::kDivide;
  const Piece scaled =
      divides ? generate<kPiece>([&](int i) { return piece[i] / step.factor; })
              : generate<kPiece>([&](int i) { return __fmul_rn(piece[i], step.factor); });
  const DType dtype = quantizer.out.rows.dtype();
  auto* const codes = quantizer.out.rows.row<std::uint8_t>(row);
  using Bytes = Chunk<std::uint8_t, kPiece>;
  Bytes bytes;
  if (dtype == DType::kFloat8E4M3) {
    bytes = bits_as<Bytes>(encode<Float8E4M3>(scaled));
  } else if (dtype == DType::kFloat8E5M2) {
    bytes = bits_as<Bytes>(encode<Float8E5M2>(scaled));
  } else {
    const auto shifted = [&](bool rounds) {
      return generate<kPiece>([&](int i) { return with_zero(scaled[i], step.zero, rounds); });
    };
    const Piece values = divides ? shifted(true) : shifted(false);
    const auto code = [&](int i) {
      return integer_code(values[i], quantizer.lowest, quantizer.highest);
    };
#pragma unroll
    for (int i = 0; i < kPiece; i += 4) {
      bytes.words[i / 4] = low_bytes(code(i), code(i + 1), code(i + 2), code(i + 3));
    }
  }
  if (kWhole || !quantizer.out.is_4_bit())
    return store_chunk(codes + column, bytes, whole_if<kWhole>(count));
  const auto paired = [&](int word) { return bytes.words[word] | bytes.words[word] >> 4; };
  std::uint64_t pairs = std::uint64_t{__byte_perm(paired(2), paired(3), 0x6420)} << 32 |
                        __byte_perm(paired(0), paired(1), 0x6420);
  if (count < kPiece) pairs &= (std::uint64_t{1} << 4 * count) - 1;
  store_chunk(codes + column / 2, bits_as<Chunk<std::uint8_t, kPiece / 2>>(pairs), (count + 1) / 2);
}

/// Every thread of the block calls this, and those without a group do not `exist`.
/// `piece_at(column)` returns the values from there on, with zeros past the end of the row.
template <bool kWhole, class PieceAt>
TILEWRIGHT_DEVICE void quantize_group(const Quantizer& quantizer, int64_t row, int64_t group,
                                      bool exists, unsigned team, const PieceAt& piece_at) {
  const Codes& out = quantizer.out;
  const unsigned rank = threadIdx.x & (team - 1);
  const int64_t first = out.columns(group).begin + rank * kPiece;
  const int64_t end = exists ? out.columns(group).end : 0;
  const int64_t stride = team * kPiece;
  const bool is_static = quantizer.scaling == Scaling::kStatic;
  Piece piece{};
  Extent<float> extent;
  int64_t column = first;
#pragma unroll 1
  for (int64_t next = first; next < end; next += stride) {
    column = next;
    piece = piece_at(column);
    if (!is_static) include(extent, piece, kWhole ? kPiece : end - column);
  }
  if (is_static && first >= end) return;
  const Step<float> step =
      is_static ? step_from(quantizer, out.scale(row, group), out.zero(row, group))
                : choose_step(quantizer, row, group, extent, team, exists && rank == 0);
  if (first >= end) return;
#pragma unroll 1
  while (true) {  // Backwards, from the piece in hand.
    write_codes<kWhole>(quantizer, row, column, end - column, piece, step);
    column -= stride;
    if (column < first) return;
    piece = piece_at(column);
  }
}

template <class Source>
struct GroupsOfRows {
  Quantizer quantizer;
  Divisor group_count;
  Source source;
};

template <class Source>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_groups(const __grid_constant__ GroupsOfRows<Source> work) {
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  const int64_t row = index / work.group_count;
  await_inputs();
  quantize_group<Source::kWhole>(work.quantizer, row, index % work.group_count,
                                 row < work.quantizer.out.rows.count(), blockDim.x,
                                 [&](int64_t column) { return work.source(row, column); });
}

/// Quantises the pieces that `source(row, column)` returns. A scale for the tensor is already
/// stored.
template <class Source>
void launch_groups(const Quantizer& given, cudaStream_t stream, const Source& source) {
  const Quantizer quantizer = given.in_runs(kRunLength);
  const Codes& out = quantizer.out;
  const int64_t groups = out.rows.count() * out.group_count;
  if (groups > std::numeric_limits<int>::max() - kMinThreads) {
    throw ValueError("too many groups for a GPU");
  }
  launch_kernel(quantize_groups<Source>, grid_of_teams(groups, team_size_for(out)), stream,
                GroupsOfRows<Source>{quantizer, Divisor(out.group_count), source});
}

}  // namespace tilewright::cuda
