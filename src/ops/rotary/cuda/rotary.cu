// A thread rotates a vector's worth of channel pairs, in one head.
#include "cuda/chunk.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "ops/rotary/params.h"

namespace tilewright::cuda {
namespace {

template <class T, bool kInterleaved>
struct Rotate {
  static constexpr int kCount = kPerVector<T>;
  RotaryParams params;
  Divisor pieces_per_head;
  Guard in_table{"rotary: `positions` must stay within the rows of `cos_sin`"};

  TILEWRIGHT_DEVICE void operator()(int64_t token, int64_t piece) const {
    const int64_t head = piece / pieces_per_head;
    const int64_t pair = piece % pieces_per_head * kCount;
    const int64_t count = params.pairs - pair;
    const int64_t key_head = head - params.query.count;
    T* const channels =
        params.channel_offset +
        (key_head < 0 ? params.query.tokens.row<T>(token) + head * params.query.stride
                      : params.key.tokens.row<T>(token) + key_head * params.key.stride);

    // The pairs are in two chunks: side by side if interleaved, else half the channels apart.
    T* const places[] = {channels + (kInterleaved ? 2 * pair : pair),
                         channels + (kInterleaved ? 2 * pair + kCount : params.pairs + pair)};
    const int64_t counts[] = {kInterleaved ? 2 * count : count,
                              kInterleaved ? 2 * count - kCount : count};
    const Chunk<T, kCount> chunks[] = {load_chunk<kCount>(places[0], counts[0]),
                                       load_chunk<kCount>(places[1], counts[1])};

    const auto row = static_cast<int64_t>(params.table_row(token));
    if (!in_table.holds(Range{0, params.cos_sin.count()}.contains(row), row)) return;
    Values<kCount> cos;
    Values<kCount> sin;
    visit_float(params.cos_sin.dtype(), [&]<class Table>() {
      const Table* const angles = params.cos_sin.row<Table>(row) + pair;
      const auto sines = load_chunk<kCount>(angles + params.pairs, count);
      cos = decode(load_chunk<kCount>(angles, count));
      sin = decode(sines);
    });

    Values<kCount> values[] = {decode(chunks[0]), decode(chunks[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& x = kInterleaved ? values[2 * i / kCount][2 * i % kCount] : values[0][i];
      float& y = kInterleaved ? values[2 * i / kCount][2 * i % kCount + 1] : values[1][i];
      const float sine = params.inverse ? -sin[i] : sin[i];
      const float turned = fmaf(x, cos[i], -(y * sine));
      y = fmaf(y, cos[i], x * sine);
      x = turned;
    }
    store_chunk(places[0], encode<T>(values[0]), counts[0]);
    store_chunk(places[1], encode<T>(values[1]), counts[1]);
  }
};

void launch(const RotaryParams& params, cudaStream_t stream) {
  visit_float(params.query.tokens.dtype(), [&]<class T>() {
    const Divisor per_head(ceil_div(params.pairs, kPerVector<T>));
    const int64_t pieces = (params.query.count + params.key.count) * per_head.value();
    const int64_t tokens = params.positions.count();
    if (params.interleaved) {
      for_each_piece(tokens, pieces, stream, Rotate<T, true>{params, per_head});
    } else {
      for_each_piece(tokens, pieces, stream, Rotate<T, false>{params, per_head});
    }
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(rotary, RotaryParams, launch)

}  // namespace tilewright::cuda
