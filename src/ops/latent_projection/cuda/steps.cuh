// What lies between the products, in pieces of 8 values. A piece never spans two strips.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/guard.cuh"
#include "cuda/team.cuh"
#include "ops/latent_projection/coding.h"

namespace tilewright::cuda {

inline constexpr int kPiece = 8;
using Piece = Values<kPiece>;

template <class T>
TILEWRIGHT_DEVICE Piece load_piece(const void* row, int column, int64_t width) {
  return decode(load_chunk<kPiece>(static_cast<const T*>(row) + column, width - column));
}

template <class T>
TILEWRIGHT_DEVICE void store_piece(const RowTarget& target, std::byte* row, int column,
                                   int64_t width, const Chunk<T, kPiece>& chunk) {
  store_chunk(reinterpret_cast<T*>(row + target.offset_of(column * sizeof(T))), chunk,
              width - column);
}

TILEWRIGHT_DEVICE Chunk<std::int8_t, kPiece> codes_of(const RowCoder& coder, const Piece& values) {
  Chunk<std::int8_t, kPiece> codes{};
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const float code =
        coder.code_of(values[i], [](float each) { return __half2float(__float2half_rn(each)); });
    codes.words[i / 4] |= (__float_as_uint(code) & 0xFF) << i % 4 * 8;
  }
  return codes;
}

/// Null if the row is skipped.
TILEWRIGHT_DEVICE std::byte* guarded_row(const RowTarget& target, int64_t index,
                                         const Guard& in_cache) {
  std::byte* const row = target.row(index);
  if (row == nullptr) in_cache.holds(target.slots[index] < 0, target.slots[index]);
  return row;
}

template <class T>
TILEWRIGHT_DEVICE void rotate_piece(const RotationStep& step, int64_t token, int64_t index,
                                    std::byte* row, int column) {
  const int half = static_cast<int>(step.width / 2);
  const T* const x = step.x.row<T>(index);
  const Piece own = load_piece<T>(x, column, step.width);
  const Piece cos = load_piece<T>(step.cos.row(token), column, step.width);
  const Piece sin = load_piece<T>(step.sin.row(token), column, step.width);
  const auto other_of = [&](int channel) {
    return channel < half ? channel + half : channel - half;
  };
  const Piece other = half % kPiece == 0
                          ? load_piece<T>(x, other_of(column), step.width)
                          : generate<kPiece>([&](int i) {
                              return static_cast<float>(x[other_of(min(column + i, 2 * half - 1))]);
                            });
  store_piece(step.target, row, column, step.width, encode<T>(generate<kPiece>([&](int i) {
                return fmaf(own[i], cos[i], (column + i < half ? -other[i] : other[i]) * sin[i]);
              })));
}

/// One row of a `RowStep`, by a whole block. A thread keeps its first piece, which usually is its
/// only one, and reads any others again for each pass.
template <class T>
class BlockRow {
 public:
  TILEWRIGHT_DEVICE BlockRow(const RowStep& step, int64_t index)
      : step_(step),
        index_(index),
        x_(step.x.row<T>(index)),
        first_(load(kPiece * static_cast<int>(threadIdx.x))) {}

  TILEWRIGHT_DEVICE void finish(std::byte* row) {
    if (step_.weight != nullptr) {
      const float squares = reduce([](float value) { return value * value; },
                                   [](float a, float b) { return a + b; }, false);
      rstd_ = rsqrtf(squares / static_cast<float>(step_.width) + step_.eps);
    }
    const bool codes = step_.target.dtype() == DType::kInt8;
    float amax = 0;
    if (codes && !step_.coding.scales) {
      __syncthreads();
      amax = reduce([](float value) { return fabsf(value); },
                    [](float a, float b) { return fmaxf(a, b); }, true);
    }
    const RowCoder coder(step_.coding, index_, amax);
    if (threadIdx.x == 0) coder.publish(index_);
    for_each(true, [&](int column, const Piece& values) {
      const Chunk<T, kPiece> rounded = encode<T>(values);
      if (step_.copy)
        store_chunk(step_.copy.row<T>(index_) + column, rounded, step_.width - column);
      codes ? store_piece(step_.target, row, column, step_.width, codes_of(coder, values))
            : store_piece(step_.target, row, column, step_.width, rounded);
    });
  }

 private:
  struct Operands {
    Chunk<T, kPiece> x;
    Chunk<T, kPiece> weight;
    Chunk<T, kPiece> bias;
  };

  [[nodiscard]] TILEWRIGHT_DEVICE Operands load(int column) const {
    const auto part = [&](const void* row) {
      if (row == nullptr || column >= step_.width) return Chunk<T, kPiece>{};
      return load_chunk<kPiece>(static_cast<const T*>(row) + column, step_.width - column);
    };
    return {part(x_), part(step_.weight), part(step_.bias)};
  }

  template <class Visit>
  TILEWRIGHT_DEVICE void for_each(bool normalized, const Visit& visit) const {
    const int first = kPiece * static_cast<int>(threadIdx.x);
#pragma unroll 1
    for (int column = first; column < step_.width;
         column += kPiece * static_cast<int>(blockDim.x)) {
      const Operands own = column == first ? first_ : load(column);
      Piece values = decode(own.x);
      if (normalized && step_.weight != nullptr) {
        const Piece weight = decode(own.weight);
        const Piece bias = decode(own.bias);
        values =
            generate<kPiece>([&](int i) { return fmaf(values[i] * rstd_, weight[i], bias[i]); });
      }
      visit(column, values);
    }
  }

  template <class Term, class Combine>
  TILEWRIGHT_DEVICE float reduce(const Term& term, const Combine& combine, bool normalized) const {
    float result = 0;
    for_each(normalized, [&](int /*column*/, const Piece& values) {
      for (const float value : values.values) result = combine(result, term(value));
    });
    return combine_team(result, blockDim.x, combine);
  }

  const RowStep& step_;
  int64_t index_;
  const T* x_;
  Operands first_;
  float rstd_ = 1;
};

}  // namespace tilewright::cuda
