// Tiles of sums in registers, and the step that scales a span's sums and adds them to memory.
#pragma once

#include "cpu/multiply/multiplier.h"
#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

template <int kRows, int kColumns, class Visit>
TILEWRIGHT_INLINE void for_each_cell(const Visit& visit) {
  TILEWRIGHT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TILEWRIGHT_UNROLL
    for (int column = 0; column < kColumns; ++column) visit(row, column);
  }
}

/// Calls `visit(row, vector, address)` for a tile in memory.
template <int kRows, int kVectors, class Visit>
TILEWRIGHT_INLINE void for_each_stored(float* stored, int64_t stride, const Visit& visit) {
  TILEWRIGHT_UNROLL
  for (int r = 0; r < kRows; ++r, stored += stride) {
    // Or the compiler would keep every address across the main loop, on the stack.
    asm volatile("" : "+r"(stored));
    TILEWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) visit(r, v, stored + v * kLanes);
  }
}

/// stored += what `dots` of codes come to, for one span of the tile's `rows` and `weights`.
template <class Sum, int kRows, int kVectors>
TILEWRIGHT_INLINE void add_span(float* stored, int64_t stride, const Sum (&dots)[kRows][kVectors],
                                const Spans& spans, const SpanRow* rows,
                                const SpanWeights* weights) {
  const int64_t weights_stride = spans.weights_stride;
  const auto own = [&](const float (SpanWeights::*member)[kPanelWidth], int v) {
    return load(weights[v / kPanelParts * weights_stride].*member + v % kPanelParts * kLanes);
  };
  F32 terms[kRows][kVectors];
  for_each_cell<kRows, kVectors>(
      [&](int r, int v) { terms[r][v] = __builtin_convertvector(dots[r][v], F32); });
  // The zero goes first, so that with integers it cancels exactly.
  if (spans.has_zeros) {
    for_each_cell<kRows, kVectors>([&](int r, int v) {
      terms[r][v] = fma(own(&SpanWeights::zero, v), splat(-rows[r].sum), terms[r][v]);
    });
  }
  if (spans.has_row_scales) {
    for_each_cell<kRows, kVectors>([&](int r, int v) { terms[r][v] *= rows[r].scale; });
  }
  for_each_stored<kRows, kVectors>(stored, stride, [&](int r, int v, const float* sum) {
    terms[r][v] = fma(terms[r][v], own(&SpanWeights::scale, v), load(sum));
  });
  if (spans.has_offsets) {
    for_each_cell<kRows, kVectors>([&](int r, int v) {
      terms[r][v] =
          fma(own(&SpanWeights::offset, v), splat(rows[r].sum * rows[r].scale), terms[r][v]);
    });
  }
  for_each_stored<kRows, kVectors>(stored, stride,
                                   [&](int r, int v, float* sum) { store(sum, terms[r][v]); });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
