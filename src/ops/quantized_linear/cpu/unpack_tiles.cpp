// Formats whose words mix channels. A code's place is the sum of a part for its channel and a part
// for its input, so `place_of` is enough to derive each format's loads and shifts at compile time.
#include <algorithm>

#include "cpu/simd/quads.h"
#include "ops/quantized_linear/cpu/panel_groups.h"
#include "ops/quantized_linear/cpu/unpack.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

using enum WeightFormat;

constexpr int kStripInputs = 16;
constexpr int kStripQuads = kStripInputs / 4;

template <WeightFormat kFormat, int kBitCount>
struct Tiling {
  static constexpr WeightFormat kLike = kFormat;
  static constexpr int kBits = kBitCount;
  static constexpr Place at(int64_t channel, int64_t input) {
    return place_of(kFormat, kBits, channel, input);
  }
};

struct UngroupedQqq : Tiling<kQqq, 4> {
  static constexpr Place at(int64_t channel, int64_t input) {
    return ungrouped_qqq_place_of(channel, input);
  }
};

/// The quads of 16 inputs, for the vector of channels from `kFirst` on.
template <class Tiles, int kFirst>
class Strip {
 public:
  TILEWRIGHT_INLINE Strip(const std::byte* first, int64_t stride)
      : first_(first), stride_(stride) {}

  template <int kQuad>
  [[nodiscard]] TILEWRIGHT_INLINE U32 quad() const {
    constexpr unsigned kMask = ((1U << Tiles::kBits) - 1) * kEachByte;
    if constexpr (Tiles::at(kPanelWidth - 1, 0).bit < 128) {
      const U32 nibbles = make_words([](int lane) { return bit_of(lane) % 8; });
      return bytes_of_rows<kQuad>() >> nibbles & kMask;
    } else {
      return (pair_of_bytes<4 * kQuad, 0>() | pair_of_bytes<4 * kQuad + 2, 2>());
    }
  }

 private:
  static constexpr int kEach = Tiles::kLike == kWna16 ? 2 : 1;  // Inputs in one load.

  static constexpr int64_t bit_of(int lane) { return Tiles::at(kFirst + lane, 0).bit; }

  /// For formats that keep an input's codes for all 16 channels together: a shuffle for each load.
  template <int kQuad>
  [[nodiscard]] TILEWRIGHT_INLINE U32 bytes_of_rows() const {
    U32 bytes{};
    for_each_index<4 / kEach>([&]<int kLoad>() {
      constexpr Place kPlace = Tiles::at(0, 4 * kQuad + kEach * kLoad);
      const U32 order = make_words([&](int lane) {
        unsigned word = 0x80 * kEachByte;
        for (int i = 0; i < kEach; ++i)
          word ^= (0x80 + bit_of(lane) / 8 + 8 * i) << 8 * (kEach * kLoad + i);
        return word;
      });
      bytes |= shuffle_bytes(
          load_repeated<2 * Tiles::kBits * kEach>(first_ + kPlace.row * stride_ + kPlace.bit / 8),
          order);
    });
    return bytes;
  }

  /// For Marlin's: the codes of `kInput` and the next, which share a word, as bytes `kByte` and the
  /// next.
  template <int kInput, int kByte>
  [[nodiscard]] TILEWRIGHT_INLINE U32 pair_of_bytes() const {
    constexpr int64_t kBit = Tiles::at(0, kInput).bit;
    constexpr int kApart = (Tiles::at(0, kInput + 1).bit - kBit) / 8;
    const U32 from =
        make_words([](int lane) { return bit_of(lane) % 32 + kBit % 32 - Tiles::at(0, 0).bit; });
    const U32 fields =
        words_at(first_ + kBit / 32 * 4) >> from & ((1U << Tiles::kBits) - 1) * kEachByte;
    return shuffle_bytes(fields, make_words([](int lane) {
                           return (0x80808080 & ~(0xFFFFU << 8 * kByte)) |
                                  (lane % 4 * 0x0404U + (kApart << 8)) << 8 * kByte;
                         }));
  }

  /// Each lane's word, for the lanes that differ from `kLane` only in `kBit` and lower bits.
  template <int kLane = 0, int kBit = kLanes / 2>
  static TILEWRIGHT_INLINE U32 words_at(const std::byte* address) {
    if constexpr (kBit == 0) {
      return U32{} + *reinterpret_cast<const std::uint32_t*>(address + bit_of(kLane) / 32 * 4);
    } else if constexpr (bit_of(kBit) / 32 == bit_of(0) / 32) {
      return words_at<kLane, kBit / 2>(address);
    } else {
      return by_lane_bit<kBit>(words_at<kLane, kBit / 2>(address),
                               words_at<kLane + kBit, kBit / 2>(address));
    }
  }

  const std::byte* first_;
  int64_t stride_;
};

/// Calls `finish(strip, part, quads)` for each 16 stored inputs of the job, and each vector.
template <class Tiles, class Finish>
TILEWRIGHT_INLINE void for_each_strip(const Unpacking& job, const Finish& finish) {
  constexpr int kInputsPerCode = Tiles::kLike == kMarlinSparse ? 2 : 1;
  constexpr Place kStep = Tiles::at(0, kStripInputs);
  constexpr Place kLast = Tiles::at(kPanelWidth - 1, kStripInputs - 1);
  constexpr int kRowCount = Tiles::at(0, kStripInputs - 1).row + 1;
  constexpr int kBytes = kLast.bit / 32 * 4 + 4;
  const ByteRows codes = job.weight.codes;
  const int64_t inputs = job.inputs.size() / kInputsPerCode;
  Prefetcher ahead = job.ahead;
  const Place start = Tiles::at(job.panel * kPanelWidth, job.inputs.begin / kInputsPerCode);

  const std::byte* row = codes.row(start.row);
  int64_t column = start.bit / 8;
  for (int64_t strip = 0; strip * kStripInputs < inputs; ++strip) {
    const std::byte* first = row + column;
    int64_t stride = codes.stride;
    ahead.advance(Tiles::kBits / 2);
    alignas(U32) std::byte padded[kRowCount][kBytes];
    if (inputs - strip * kStripInputs < kRowCount || column + kBytes > codes.width) [[unlikely]] {
      std::memset(padded, 0, sizeof(padded));
      for (int64_t r = 0; r < kRowCount && r < inputs - strip * kStripInputs; ++r) {
        std::memcpy(padded[r], first + r * stride, std::min<int64_t>(kBytes, codes.width - column));
      }
      first = padded[0];
      stride = kBytes;
    }
    for_each_index<kPanelParts>([&]<int kPart>() {
      const Strip<Tiles, kPart * kLanes> reader(first, stride);
      U32 quads[kStripQuads];
      for_each_index<kStripQuads>(
          [&]<int kQuad>() { quads[kQuad] = reader.template quad<kQuad>(); });
      finish(strip, kPart, quads);
    });
    row += kStep.row * codes.stride;
    column += kStep.bit / 8;
  }
}

/// Stores `convert(quad, strip, part)` for each quad.
template <class Tiles, class Convert>
TILEWRIGHT_INLINE void unpack_as(const Unpacking& job, const Convert& convert) {
  std::byte* const target = job.quads;
  for_each_strip<Tiles>(job, [&](int64_t strip, int part, const U32(&quads)[kStripQuads]) {
    TILEWRIGHT_UNROLL
    for (int i = 0; i < kStripQuads; ++i) {
      store_quads(target + (strip * kStripQuads + i) * kCacheLine + part * sizeof(U32),
                  convert(quads[i], strip, part));
    }
  });
}

template <WeightFormat kFormat, int kBits>
[[gnu::flatten]] void unpack_codes(const Unpacking& job) {
  const unsigned sign = kFormat == kColumns ? sign_bit_of(job.weight.code) * kEachByte : 0;
  unpack_as<Tiling<kFormat, kBits>>(job, [&](U32 quad, int64_t, int) { return quad ^ sign; });
}

/// A code is the high nibble of an int8.
[[gnu::flatten]] void unpack_ungrouped_qqq(const Unpacking& job) {
  unpack_as<UngroupedQqq>(job, [](U32 quad, int64_t, int) { return quad << 4 ^ 0x80 * kEachByte; });
}

/// int8 = round((code - 8) · scale)
[[gnu::flatten]] void unpack_grouped_qqq(const Unpacking& job) {
  PanelTable table;
  table.open(job.weight.qqq_scales, job.panel, job.panel, job.weight.channels);
  float scales[kPanelWidth];
  int64_t next_group_strip = 0;
  unpack_as<Tiling<kQqq, 4>>(job, [&](U32 quad, int64_t strip, int part) {
    if (strip == next_group_strip) {
      const int64_t size = job.weight.qqq_group_size;
      const int64_t group = (job.inputs.begin + strip * kStripInputs) / size;
      table.load_values(scales, {group, group + 1});
      next_group_strip = ((group + 1) * size - job.inputs.begin) / kStripInputs;
    }
    const auto expanded = [&]<int kByte>() {
      const F32 code = aligned_byte<kByte>(quad) - (kIntegerAligner + 8);
      const F32 sum = fma(code, load(scales + part * kLanes), splat(kIntegerAligner + 128));
      return U32(min(max(sum, splat(kIntegerAligner)), splat(kIntegerAligner + 255)));
    };
    return (expanded.template operator()<0>() & 255) | expanded.template operator()<1>() << 8 |
           expanded.template operator()<2>() << 16 | expanded.template operator()<3>() << 24;
  });
}

/// Moves each kept code to its position, and fills the others with the zero.
template <int kBits>
[[gnu::flatten]] void unpack_sparse(const Unpacking& job) {
  const ByteRows positions = job.weight.table;
  const unsigned zeros = job.weight.zero * kEachByte;
  const Place start = sparse_positions_of(job.panel * kPanelWidth, job.inputs.begin);
  std::byte* const target = job.quads;
  for_each_strip<Tiling<kMarlinSparse, kBits>>(job, [&](int64_t strip, int part,
                                                        const U32(&kept)[kStripQuads]) {
    const auto* const row =
        reinterpret_cast<const std::uint16_t*>(positions.row(start.row + strip) + start.bit / 8);
    prefetch(positions.row(start.row + strip + kUnitInputs / 32) + start.bit / 8 + strip % 2 * 128);
    const U32 fields = make_words([&](int lane) {
      const auto half = [&](int input) {
        return row[sparse_positions_of(part * kLanes + lane, input).bit / 16];
      };
      return half(0) | unsigned{half(16)} << 16;
    });
    TILEWRIGHT_UNROLL
    for (int quad = 0; quad < kRunQuads; ++quad) {
      const U32 pair = (kept[quad / 2] ^ zeros) >> quad % 2 * 16;
      const U32 both = fields >> 4 * quad;
      const U32 placed = (pair & 255) << (both << 3 & 24) | (pair >> 8 & 255) << (both << 1 & 24);
      store_quads(target + (strip * kRunQuads + quad) * kCacheLine + part * sizeof(U32),
                  placed ^ zeros);
    }
  });
}

}  // namespace

Unpacker tile_unpacker(const WeightView& weight) {
  const bool nibbles = bits_of(weight.code) == 4;
  switch (weight.format) {
    case kColumns:
      return nibbles ? &unpack_codes<kColumns, 4> : &unpack_codes<kColumns, 8>;
    case kAwq:
      return nibbles ? &unpack_codes<kAwq, 4> : &unpack_codes<kAwq, 8>;
    case kWna16:
      return &unpack_codes<kWna16, 4>;
    case kMarlinSparse:
      return nibbles ? &unpack_sparse<4> : &unpack_sparse<8>;
    case kQqq:
      return weight.qqq_scales ? &unpack_grouped_qqq : &unpack_ungrouped_qqq;
    default:
      return nibbles ? &unpack_codes<kMarlin, 4> : &unpack_codes<kMarlin, 8>;
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
