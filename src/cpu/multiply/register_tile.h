// The register-blocked product that the FMA and dot-product multipliers share.
//
// A `Decoder` describes one panel format on one instruction:
//   Left                      what a left row holds for one step: a float or a bf16 pair
//   kSteps                    steps in one line
//   decode(line, step, part)  vector `part` of the 16 channels at that step
//   multiply_add(left, right, sums)
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "cpu/multiply/multiplier.h"
#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

inline constexpr int kPanelParts = kPanelWidth / kLanes;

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

template <class Decoder, int kRows, int kPanels>
[[gnu::flatten]] void multiply_tile(const Product& product, int64_t row, int64_t panel,
                                    PrefetchShare share) {
  using Left = typename Decoder::Left;
  constexpr int kVectors = kPanels * kPanelParts;
  const int64_t sums_stride = product.sums_stride;
  const int64_t left_stride = product.left_stride;
  const std::byte* const* upcoming = product.upcoming + panel;

  F32 sums[kRows][kVectors] = {};
  const auto for_each_sum = [&](const auto& visit) {
    // NOLINTNEXTLINE(misc-const-correctness): one of the visitors stores.
    float* stored = product.sums + row * sums_stride + panel * kPanelWidth;
    TILEWRIGHT_UNROLL
    for (int r = 0; r < kRows; ++r, stored += sums_stride) {
      // Or the compiler would keep every address across the main loop, on the stack.
      asm volatile("" : "+r"(stored));
      TILEWRIGHT_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(sums[r][v], stored + v * kLanes);
    }
  };
  if (product.accumulate) for_each_sum([](F32& sum, const float* stored) { sum = load(stored); });
  const std::byte* lines[kPanels];
  TILEWRIGHT_UNROLL
  for (int i = 0; i < kPanels; ++i) lines[i] = product.panels[panel + i];

  const std::byte* left = product.left + row * left_stride;
  const int64_t end = panel_bytes(Decoder::kRight, product.depth);
  for (int64_t offset = 0; offset < end; offset += kCacheLine) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < kPanels; ++i) prefetch(upcoming[i] + share.offset);
    share.offset += share.bytes_per_line;

    TILEWRIGHT_UNROLL
    for (int step = 0; step < Decoder::kSteps; ++step) {
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        // Whichever operand has fewer values stays in registers; the compiler merges the repeats.
        const int r = kRows > 3 ? i / kVectors : i % kRows;
        const int v = kRows > 3 ? i % kVectors : i / kRows;
        Left value;
        std::memcpy(&value, left + r * left_stride + step * sizeof(Left), sizeof(Left));
        const auto right = Decoder::decode(lines[v / kPanelParts] + offset, step, v % kPanelParts);
        sums[r][v] = Decoder::multiply_add(value, right, sums[r][v]);
      }
    }
    left += Decoder::kSteps * sizeof(Left);
  }

  for_each_sum([](F32 sum, float* stored) { store(stored, sum); });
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
  const int64_t bytes = panel_bytes(Decoder::kRight, product.depth);
  int64_t row = 0;
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t rows = ceil_div(product.rows - row, passes - pass);
    kByRows[rows - 1](product, row, 0, {bytes * pass / passes, ceil_div(kCacheLine, passes)});
    row += rows;
  }
}

/// Writes out what `Decoder` would feed the multiply-adds: a panel of its operand type.
template <class Decoder>
void decode_panel(std::byte* target, const std::byte* panel, int64_t depth) {
  const std::byte* const end = panel + panel_bytes(Decoder::kRight, depth);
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
