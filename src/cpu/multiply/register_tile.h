// The register-blocked product that the FMA and dot-product multipliers share.
//
// A `Decoder` describes one panel format on one instruction:
//   Left, Sum                 what a left row holds for one step (a float, a bf16 pair or four
//                             int8), and the vector that sums it
//   kRight, kSteps            what a panel holds (a `DType` or `Quads`), and the steps in one line
//   kTakesSpans               present if products may have `Spans`
//   decode(line, step, part)  vector `part` of the 16 channels at that step
//   multiply_add(left, right, sums)
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "cpu/multiply/spans.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

// Sums take three quarters of the registers. Six rows by four vectors (two on AVX2) leaves room
// for one step's operands, and does 24 multiply-adds for 10 loads.
inline constexpr int kSumRegisters = kRegisters * 3 / 4;
inline constexpr int kTileRows = 6;

/// Few rows take more panels: that covers the multiply-add's latency, and reads more streams.
constexpr int tile_panels(int rows) {
  return std::bit_floor<unsigned>(std::min(kSumRegisters / rows, 8) / kPanelParts);
}

/// The part of each upcoming panel that one pass prefetches.
struct PrefetchShare {
  int64_t offset;
  int64_t bytes_per_line;
};

/// The size of `depth` steps of a panel, which are whole lines.
template <class Decoder>
TILEWRIGHT_INLINE int64_t bytes_of(std::uint64_t depth) {
  return depth * (kCacheLine / line_depth(Decoder::kRight));
}

template <class Decoder, int kRows, int kPanels>
class RegisterTile {
 public:
  TILEWRIGHT_INLINE RegisterTile(const Product& product, int64_t row, int64_t panel,
                                 PrefetchShare share)
      : product_(product),
        row_(row),
        panel_(panel),
        share_(share),
        left_(product.left + row * product.left_stride),
        left_stride_(product.left_stride),
        upcoming_(product.upcoming + panel),
        is_near_(product.is_upcoming_near) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < kPanels; ++i) lines_[i] = product.panels[panel + i];
  }

  TILEWRIGHT_INLINE void multiply() {
    Sum sums[kRows][kVectors] = {};
    if (product_.accumulate) {
      visit(sums, [](Sum& sum, const float* stored) { sum = Sum(load(stored)); });
    }
    add_lines(sums, bytes_of<Decoder>(product_.depth));
    visit(sums, [](Sum sum, float* stored) { store(stored, F32(sum)); });
  }

  TILEWRIGHT_INLINE void multiply_in_spans() {
    const Spans& spans = *product_.spans;
    const int64_t end = bytes_of<Decoder>(product_.depth);
    const SpanRow* rows = spans.rows + row_;
    const SpanWeights* weights = spans.weights + panel_ * spans.weights_stride;
    Sum sums[kRows][kVectors] = {};
    if (!product_.accumulate) visit(sums, [](Sum, float* stored) { store(stored, F32{}); });
    for (; offset_ < end; rows += spans.rows_stride, ++weights) {
      for_each_cell<kRows, kVectors>(
          [&](int r, int v) { sums[r][v] = Sum(I32{} + rows[r].start); });
      add_lines(sums, std::min(offset_ + bytes_of<Decoder>(spans.depth), end));
      add_span(first_sum(), product_.sums_stride, sums, spans, rows, weights);
    }
  }

 private:
  using Left = typename Decoder::Left;
  using Sum = typename Decoder::Sum;
  static constexpr int kVectors = kPanels * kPanelParts;

  [[nodiscard]] TILEWRIGHT_INLINE float* first_sum() const {
    return product_.sums + row_ * product_.sums_stride + panel_ * kPanelWidth;
  }

  template <class Visit>
  TILEWRIGHT_INLINE void visit(Sum (&sums)[kRows][kVectors], const Visit& function) const {
    for_each_stored<kRows, kVectors>(
        first_sum(), product_.sums_stride,
        [&](int r, int v, float* stored) { function(sums[r][v], stored); });
  }

  TILEWRIGHT_INLINE void add_lines(Sum (&sums)[kRows][kVectors], int64_t end) {
    for (; offset_ < end; offset_ += kCacheLine) {
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        const std::byte* const ahead = upcoming_[i] + share_.offset;
        is_near_ ? __builtin_prefetch(ahead) : prefetch(ahead);
      }
      share_.offset += share_.bytes_per_line;

      for_each_cell<Decoder::kSteps, kRows * kVectors>([&](int step, int i) {
        // Whichever operand has fewer values stays in registers; the compiler merges the repeats.
        const int r = kRows > 3 ? i / kVectors : i % kRows;
        const int v = kRows > 3 ? i % kVectors : i / kRows;
        Left value;
        std::memcpy(&value, left_ + r * left_stride_ + step * sizeof(Left), sizeof(Left));
        const auto right =
            Decoder::decode(lines_[v / kPanelParts] + offset_, step, v % kPanelParts);
        sums[r][v] = Decoder::multiply_add(value, right, sums[r][v]);
      });
      left_ += Decoder::kSteps * sizeof(Left);
    }
  }

  const Product& product_;
  int64_t row_;
  int64_t panel_;
  PrefetchShare share_;
  const std::byte* left_;
  int64_t left_stride_;
  const std::byte* const* upcoming_;
  bool is_near_;
  const std::byte* lines_[kPanels];
  int64_t offset_ = 0;
};

template <class Decoder, int kRows, int kPanels>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const Product& product, int64_t row,
                                                   int64_t panel, PrefetchShare share) {
  RegisterTile<Decoder, kRows, kPanels> tile(product, row, panel, share);
  if constexpr (requires { Decoder::kTakesSpans; }) {
    if (product.spans != nullptr) return tile.multiply_in_spans();
  }
  tile.multiply();
}

/// One pass of `kRows` rows over the panels from `panel` on, in the widest tiles that fit.
template <class Decoder, int kRows, int kPanels = tile_panels(kRows)>
void multiply_rows(const Product& product, int64_t row, int64_t panel, PrefetchShare share) {
  for (; panel + kPanels <= product.panel_count; panel += kPanels) {
    multiply_tile<Decoder, kRows, kPanels>(product, row, panel, share);
  }
  if constexpr (kPanels > 1) multiply_rows<Decoder, kRows, kPanels / 2>(product, row, panel, share);
}

template <class Decoder>
void multiply_in_registers(const Product& product) {
  static constexpr auto kByRows = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{&multiply_rows<Decoder, kIndex + 1>...};
  }(std::make_integer_sequence<int, kTileRows>{});

  // Equal passes: 16 rows run as 6 + 5 + 5, since a short last pass would wait on its loads.
  const int64_t passes = ceil_div(product.rows, kTileRows);
  const int64_t bytes = bytes_of<Decoder>(product.depth) / kCacheLine * product.upcoming_line;
  int64_t row = 0;
  for (int64_t pass = 0; pass < passes; ++pass) {
    // Six sums would wait for each other, so a lone panel takes two passes at once.
    if constexpr (kPanelParts == 1 && std::is_same_v<decltype(Decoder::kRight), const DType>) {
      if (product.panel_count == 1 && product.rows - row >= 2 * kTileRows) {
        multiply_tile<Decoder, 2 * kTileRows, 1>(
            product, row, 0, {bytes * pass / passes, ceil_div(2 * product.upcoming_line, passes)});
        row += 2 * kTileRows;
        ++pass;
        continue;
      }
    }
    const int64_t rows = ceil_div(product.rows - row, passes - pass);
    kByRows[rows - 1](product, row, 0,
                      {bytes * pass / passes, ceil_div(product.upcoming_line, passes)});
    row += rows;
  }
}

template <class Decoder>
constexpr Multiplier quad_multiplier_of(DType left, float gain = 1.0F) {
  return {.left = left,
          .right = DType::kUInt8,
          .tile_rows = kTileRows,
          .tile_depth = line_depth(Decoder::kRight),
          .gain = gain,
          .multiply = &multiply_in_registers<Decoder>};
}

/// Writes out what `Decoder` would feed the multiply-adds: a panel of its operand type.
template <class Decoder>
[[gnu::flatten]] void decode_panel(std::byte* target, const std::byte* panel, int64_t depth) {
  const std::byte* const end = panel + bytes_of<Decoder>(depth);
  for (; panel < end; panel += kCacheLine, target += Decoder::kSteps * kCacheLine) {
    using Right = decltype(Decoder::decode(panel, 0, 0));
    Right decoded[Decoder::kSteps * kPanelParts];
    TILEWRIGHT_UNROLL
    for (int i = 0; i < Decoder::kSteps * kPanelParts; ++i) {
      decoded[i] = Decoder::decode(panel, i / kPanelParts, i % kPanelParts);
    }
    TILEWRIGHT_UNROLL
    for (int i = 0; i < Decoder::kSteps * kPanelParts; ++i) {
      store_words(target + i * sizeof(Right), I32(decoded[i]), Full{});
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
