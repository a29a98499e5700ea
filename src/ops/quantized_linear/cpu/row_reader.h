// Runs the shared decoders on rows of blocks, by transposing 16 rows so that a lane has a channel.
#pragma once

#include <algorithm>

#include "cpu/simd/quads.h"
#include "cpu/transpose.h"
#include "ops/quantized_linear/cpu/unpack.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// A decoder's `Reader`, on transposed words. Offsets are constants once a unit is unrolled.
struct TransposedBlock : QuadLanes {
  const std::byte* lines;
  int start;

  [[nodiscard]] TILEWRIGHT_INLINE U32 word(int offset) const {
    return (start + offset) % 4 == 0 ? around(offset)
                                     : around(offset) >> 16 | around(offset + 4) << 16;
  }
  [[nodiscard]] TILEWRIGHT_INLINE U32 half(int offset) const { return from(offset) & 0xFFFF; }
  [[nodiscard]] TILEWRIGHT_INLINE U32 byte(int offset) const { return from(offset) & 0xFF; }

 private:
  [[nodiscard]] TILEWRIGHT_INLINE U32 around(int offset) const {
    return load_quads(lines + (start + offset) / 4 * kCacheLine);
  }
  [[nodiscard]] TILEWRIGHT_INLINE U32 from(int offset) const {
    return around(offset) >> (start + offset) % 4 * 8;
  }
};

/// A panel's rows, from `offset` bytes on. Channels past the end repeat the last one.
TILEWRIGHT_INLINE ChannelRows rows_of_panel(const WeightView& weight, int64_t panel,
                                            int64_t offset) {
  ChannelRows rows;
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    rows[i] = weight.codes.row(std::min(panel * kPanelWidth + i, weight.channels - 1)) + offset;
  }
  return rows;
}

/// Stores run `index` of a unit, for one vector of channels.
template <class Decoder, class Reader>
TILEWRIGHT_INLINE void store_run(const Run<Reader>& run, int index, int part, std::byte* quads,
                                 SpanWeights* spans) {
  TILEWRIGHT_UNROLL
  for (int quad = 0; quad < kRunQuads; ++quad) {
    store_quads(quads + (index * kRunQuads + quad) * kCacheLine + part * sizeof(U32),
                run.quads[quad]);
  }
  constexpr int kSpans = Decoder::kGroup == 0 ? 0 : kRunInputs / Decoder::kGroup;
  TILEWRIGHT_UNROLL
  for (int i = 0; i < kSpans; ++i) {
    SpanWeights& span = spans[index * kSpans + i];
    store(span.scale + part * kLanes, run.scales[i]);
    if (Decoder::kZero == 0) store(span.offset + part * kLanes, run.offsets[i]);
  }
}

/// The last rows of a tensor have nothing after them to read whole lines from.
[[gnu::noinline]] inline void transpose_last(std::byte* lines, const ChannelRows& rows,
                                             int64_t offset, int64_t bytes) {
  std::byte padded[kPanelWidth][2 * kUnitInputs] = {};
  ChannelRows copies;
  for (int i = 0; i < kPanelWidth; ++i) {
    std::memcpy(padded[i], rows[i] + offset, bytes);
    copies[i] = padded[i];
  }
  pack_channels(DType::kFloat32, lines, copies, round_up(bytes + 1, kCacheLine) / 4);
}

template <class Decoder>
[[gnu::flatten]] void unpack_rows(const Unpacking& job) {
  constexpr int kBytes = kUnitInputs / Decoder::kInputs * Decoder::kBytes;
  constexpr int kRuns = kUnitInputs / kRunInputs;
  constexpr int kWhole = round_down(kBytes, kCacheLine);
  // Prefetches are spread over both halves of the work.
  constexpr int kLinesPerSlice = kPanelWidth / 2;
  constexpr int kLinesLeft = ceil_div(kBytes, 4) - kWhole / kCacheLine * kLinesPerSlice;
  const WeightView& weight = job.weight;
  const ChannelRows rows = rows_of_panel(weight, job.panel, 0);
  const int64_t readable = weight.codes.row(weight.channels - 1) + weight.codes.width - rows.back();
  int64_t offset = job.inputs.begin / kUnitInputs * kBytes;
  Prefetcher ahead = job.ahead;
  std::byte* quads = job.quads;
  SpanWeights* spans = job.spans;

  for (int64_t left = job.inputs.size(); left > 0; left -= kUnitInputs, offset += kBytes) {
    alignas(kCacheLine) std::byte lines[(kWhole + kCacheLine) * kPanelWidth];
    if (offset + round_up(kBytes, kCacheLine) > readable) {
      transpose_last(lines, rows, offset, std::min<int64_t>(kBytes, weight.codes.width - offset));
    } else {
      const int64_t wanted = weight.codes.width - offset;
      for (int byte = 0; byte < kWhole && byte < wanted; byte += kCacheLine) {
        transpose_slice<std::uint32_t>(lines + byte * kPanelWidth, rows, offset + byte);
        ahead.advance(kLinesPerSlice);
      }
      transpose_slice<std::uint32_t, kBytes - kWhole>(lines + kWhole * kPanelWidth, rows,
                                                      offset + kWhole);
    }
    for (int part = 0; part < kPanelParts; ++part) {
      TILEWRIGHT_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        if (run * kRunInputs >= left) break;
        constexpr int kRunsInBlock = Decoder::kInputs / kRunInputs;
        const TransposedBlock block{
            {}, lines + part * sizeof(U32), run / kRunsInBlock * Decoder::kBytes};
        store_run<Decoder>(Decoder::decode(block, run % kRunsInBlock), run, part, quads, spans);
        if (part == 0) ahead.advance((run + 1) * kLinesLeft / kRuns - run * kLinesLeft / kRuns);
      }
    }
    quads += panel_bytes(DType::kUInt8, kUnitInputs);
    if constexpr (Decoder::kGroup > 0) spans += kUnitInputs / Decoder::kGroup;
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
