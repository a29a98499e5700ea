// Multipliers on AMX tiles. Sixteen lines of bf16 pairs or of quads are one right-hand tile.
//
// Four tiles hold sums, two the left operand and two the right, in one of two shapes:
//
//   more than 16 rows:      right 6  right 7       up to 16 rows:   right 6    7    6    7
//                  left 4   sums 0   sums 1                 left 4  sums  0    1    2    3
//                  left 5   sums 2   sums 3
//
// The square loads one tile per product. The strip reads four streams of weights at once, which is
// what matters when few rows leave it waiting for memory.
#include <algorithm>
#include <cstring>

#include "cpu/multiply/catalog.h"
#include "cpu/multiply/pair_decoders.h"
#include "cpu/multiply/register_tile.h"
#include "cpu/multiply/tile_emulator.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

#ifdef __AMX_TILE__
using Tiles = TileUnit;
#else
using Tiles = TileEmulator;
#endif

constexpr int kLeftTile = 4;
constexpr int kRightTile = 6;
constexpr int kStripPanels = 4;
constexpr int64_t kTileDepth = 2 * kTileHeight;
constexpr int64_t kTileBytes = kTileHeight * kCacheLine;
static_assert(kDepthPadding % kTileDepth == 0 && kRowPadding % kTileHeight == 0);

void enter(int64_t max_rows) {
  TileConfig config;
  for (int tile = 0; tile < kTileRegisters; ++tile) {
    config.row_bytes[tile] = kCacheLine;
    config.rows[tile] = tile < kRightTile ? std::min(max_rows, kTileHeight) : kTileHeight;
  }
  Tiles::configure(config);
}

template <bool kInteger, int kHigh, int kWide>
[[gnu::flatten]] void multiply_block(const Product& product, int64_t row, int64_t panel,
                                     PrefetchShare share) {
  const int64_t left_stride = product.left_stride;
  const int64_t sums_stride = product.sums_stride * sizeof(float);
  const auto sums_at = [&](int tile) {
    return product.sums + (row + tile / kWide * kTileHeight) * product.sums_stride +
           (panel + tile % kWide) * kPanelWidth;
  };
  // Each load comes just before its first use: tiles are not renamed, so it must wait for the
  // products that still read the register.
  const auto step = [&](const std::byte* left, const auto& right_at) {
    for_each_index<kHigh * kWide>([&]<int kSums>() {
      constexpr int kRow = kSums / kWide;
      constexpr int kColumn = kSums % kWide;
      if constexpr (kColumn == 0) {
        Tiles::load<kLeftTile + kRow>(left + kRow * kTileHeight * left_stride, left_stride);
      }
      if constexpr (kRow == 0)
        Tiles::stream<kRightTile + kColumn % 2>(right_at(kColumn), kCacheLine);
      Tiles::multiply_add<kInteger, kSums, kLeftTile + kRow, kRightTile + kColumn % 2>();
    });
  };

  for_each_index<kHigh * kWide>([&]<int kSums>() {
    product.accumulate ? Tiles::load<kSums>(sums_at(kSums), sums_stride) : Tiles::zero<kSums>();
  });

  const std::byte* left = product.left + row * left_stride;
  const std::byte* const* panels = product.panels + panel;
  const int64_t bytes = panel_bytes(kInteger ? DType::kUInt8 : DType::kBFloat16, product.depth);
  int64_t offset = 0;
  for (; offset + kTileBytes <= bytes; offset += kTileBytes, left += kCacheLine) {
    step(left, [&](int column) { return panels[column] + offset; });
    const int64_t prefetch_end = share.offset + share.bytes_per_line * kTileHeight;
    for (int64_t ahead = share.offset; ahead < prefetch_end; ahead += kCacheLine) {
      for (int column = 0; column < kWide; ++column) {
        prefetch(product.upcoming[panel + column] + ahead);
      }
    }
    share.offset = prefetch_end;
  }
  if (offset < bytes) {
    alignas(kCacheLine) std::byte padded[kWide][kTileBytes] = {};
    for (int column = 0; column < kWide; ++column) {
      std::memcpy(padded[column], panels[column] + offset, bytes - offset);
    }
    step(left, [&](int column) { return padded[column]; });
  }

  for_each_index<kHigh * kWide>(
      [&]<int kSums>() { Tiles::store<kSums>(sums_at(kSums), sums_stride); });
}

// Tiles cannot scale their sums, so each span's pass through a buffer.
template <bool kInteger, int kHigh, int kWide>
[[gnu::flatten]] void multiply_spans(const Product& product, int64_t row, int64_t panel,
                                     PrefetchShare share) {
  using Sum = std::conditional_t<kInteger, I32, F32>;
  constexpr int64_t kStepBytes = kInteger ? 1 : 2;
  const Spans& spans = *product.spans;
  const int64_t rows = std::min(product.rows - row, kHigh * kTileHeight);
  float* const sums = product.sums + row * product.sums_stride + panel * kPanelWidth;
  for (int64_t r = 0; r < rows && !product.accumulate; ++r) {
    std::fill_n(sums + r * product.sums_stride, kWide * kPanelWidth, 0.0F);
  }
  alignas(kCacheLine) float buffer[kHigh * kTileHeight][kWide * kPanelWidth];
  const std::byte* panels[kWide];
  Product part = {.left_stride = product.left_stride,
                  .panels = panels,
                  .upcoming = product.upcoming + panel,
                  .sums = buffer[0],
                  .sums_stride = kWide * kPanelWidth};
  for (int64_t span = 0, done = 0; done < product.depth; ++span, done += spans.depth) {
    part.left = product.left + row * product.left_stride + done * kStepBytes;
    part.depth = std::min(spans.depth, product.depth - done);
    for (int i = 0; i < kWide; ++i)
      panels[i] = product.panels[panel + i] + done * kStepBytes * kPanelWidth;
    multiply_block<kInteger, kHigh, kWide>(part, 0, 0, share);
    share.offset += share.bytes_per_line * part.depth * kStepBytes / 4;
    for (int64_t r = 0; r < rows; ++r) {
      const SpanRow* const own = spans.rows + span * spans.rows_stride + row + r;
      Sum dots[1][kWide];
      for_each_cell<1, kWide>([&](int, int v) {
        dots[0][v] = Sum(load(buffer[r] + v * kLanes)) + Sum(I32{} + own->start);
      });
      add_span(sums + r * product.sums_stride, 0, dots, spans, own,
               spans.weights + panel * spans.weights_stride + span);
    }
  }
}

template <bool kInteger, int kHigh, int kWide = kStripPanels / kHigh>
void multiply_pass(const Product& product, int64_t row, int64_t panel, PrefetchShare share) {
  for (; panel + kWide <= product.panel_count; panel += kWide) {
    if (product.spans != nullptr) {
      multiply_spans<kInteger, kHigh, kWide>(product, row, panel, share);
    } else {
      multiply_block<kInteger, kHigh, kWide>(product, row, panel, share);
    }
  }
  if constexpr (kWide > 1) multiply_pass<kInteger, kHigh, kWide / 2>(product, row, panel, share);
}

template <bool kInteger>
void multiply_lines(const Product& product) {
  const int64_t passes = ceil_div(product.rows, 2 * kTileHeight);
  const int64_t upcoming_bytes = product.depth / (kInteger ? 4 : 2) * product.upcoming_line;
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t row = pass * 2 * kTileHeight;
    const PrefetchShare share{upcoming_bytes * pass / passes,
                              ceil_div(product.upcoming_line, passes)};
    if (product.rows - row > kTileHeight) {
      multiply_pass<kInteger, 2>(product, row, 0, share);
    } else {
      multiply_pass<kInteger, 1>(product, row, 0, share);
    }
  }
}

// Tiles load from memory alone, so other formats pass through a buffer that stays in L1.
template <class Decoder>
void multiply_decoding(const Product& product) {
  constexpr int64_t kChunkDepth = 128;
  alignas(kCacheLine) std::byte buffer[kStripPanels][panel_bytes(DType::kBFloat16, kChunkDepth)];
  const std::byte* decoded[kStripPanels];
  const std::byte* upcoming[kStripPanels];
  Product chunk = product;
  chunk.panels = decoded;
  chunk.upcoming = upcoming;
  chunk.upcoming_line = kCacheLine / Decoder::kSteps;
  for (int64_t panel = 0; panel < product.panel_count; panel += kStripPanels) {
    chunk.panel_count = std::min<int64_t>(kStripPanels, product.panel_count - panel);
    chunk.sums = product.sums + panel * kPanelWidth;
    for (int64_t done = 0; done < product.depth; done += kChunkDepth) {
      chunk.depth = std::min(kChunkDepth, product.depth - done);
      chunk.left = product.left + done * sizeof(BFloat16);
      chunk.accumulate = product.accumulate || done > 0;
      const int64_t offset = panel_bytes(Decoder::kRight, done);
      for (int64_t i = 0; i < chunk.panel_count; ++i) {
        decode_panel<Decoder>(buffer[i], product.panels[panel + i] + offset, chunk.depth);
        decoded[i] = buffer[i];
        upcoming[i] = product.upcoming[panel + i] + offset;
      }
      multiply_lines<false>(chunk);
    }
  }
}

constexpr Multiplier kBFloat16 = {.left = DType::kBFloat16,
                                  .right = DType::kBFloat16,
                                  .tile_rows = 2 * kTileHeight,
                                  .tile_depth = kTileDepth,
                                  .block_rows = 256,
                                  .block_panels = 16,
                                  .multiply = &multiply_lines<false>,
                                  .enter = &enter,
                                  .leave = &Tiles::release};

template <class Decoder>
constexpr Multiplier kDecoding = [] {
  Multiplier multiplier = kBFloat16;
  multiplier.right = Decoder::kRight;
  multiplier.multiply = &multiply_decoding<Decoder>;
  multiplier.decode = &decode_panel<Decoder>;
  multiplier.decoded = &kBFloat16;
  return multiplier;
}();

}  // namespace

const Multiplier& tile_multiplier(DType right) {
  if (right == DType::kBFloat16) return kBFloat16;
  return right == DType::kFloat8E4M3 ? kDecoding<E4M3Pairs> : kDecoding<E5M2Pairs>;
}

const Multiplier& quad_tile_multiplier() {
  static constexpr Multiplier kQuads = [] {
    Multiplier multiplier = kBFloat16;
    multiplier.left = DType::kInt8;
    multiplier.right = DType::kUInt8;
    multiplier.tile_depth = 2 * kTileDepth;
    multiplier.multiply = &multiply_lines<true>;
    return multiplier;
  }();
  return kQuads;
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
