// What every decoder of quantised weights produces, and the decoders of plain codes.
//
// A decoder is written once, on 32-bit words. On a GPU a word is one thread's, and on a CPU it is
// a vector with a channel in each lane. The back end passes a `Reader` of one block of a channel:
//
//   Word, Float                 unsigned and float, or vectors of them
//   word(i), half(i), byte(i)   the 4, 2 or 1 bytes at offset i, which is even for the first two
//   to_float(word)              a signed integer's value
//   from_half(word)             the f16 in the low 16 bits
//   pick_bytes<kOrder>(a, b)    byte i is the one that nibble i of `kOrder` names: a's 0-3, b's 4-7
//   look_up<kTable>(word)       each byte, which is below 16, replaced from a `ByteTable`
//   gather(table, word)         table[word]
#pragma once

#include "core/common.h"
#include "tilewright/quantized_linear.h"

#ifdef __CUDACC__
#define TILEWRIGHT_DECODER __device__ __forceinline__
#define TILEWRIGHT_TABLE alignas(16) static __device__ const
#else
#define TILEWRIGHT_DECODER TILEWRIGHT_INLINE
#define TILEWRIGHT_TABLE alignas(16) inline constexpr
#endif

namespace tilewright {

inline constexpr int kRunInputs = 32;
inline constexpr int kRunQuads = kRunInputs / 4;
inline constexpr unsigned kEachByte = 0x01010101;
inline constexpr unsigned kLowNibbles = 0x0F * kEachByte;

/// 32 consecutive inputs of a channel. A quad has the codes of four, as unsigned bytes. Each half
/// of the run has weight = (code - `kZero`) · scale + offset.
template <class Reader>
struct Run {
  using Float = typename Reader::Float;

  typename Reader::Word quads[kRunQuads];
  Float scales[2];
  Float offsets[2];

  template <class QuadAt>
  TILEWRIGHT_DECODER Run(const QuadAt& quad_at, Float first_scale = Float(),
                         Float second_scale = Float(), Float first_offset = Float(),
                         Float second_offset = Float())
      : quads{quad_at(0), quad_at(1), quad_at(2), quad_at(3),
              quad_at(4), quad_at(5), quad_at(6), quad_at(7)},
        scales{first_scale, second_scale},
        offsets{first_offset, second_offset} {}
};

/// A block's inputs and bytes, how many inputs share a scale (0 if the scales are not in the
/// block), and the code that means zero.
template <int kInputCount, int kByteCount, int kGroupSize, int kZeroCode>
struct BlockShape {
  static constexpr int kInputs = kInputCount;
  static constexpr int kBytes = kByteCount;
  static constexpr int kGroup = kGroupSize;
  static constexpr int kZero = kZeroCode;
};

/// Sixteen bytes, as a template argument.
struct ByteTable {
  unsigned words[4] = {};

  constexpr ByteTable(const int (&values)[16], int added) {
    for (int i = 0; i < 16; ++i)
      words[i / 4] |= static_cast<unsigned>(values[i] + added) << i % 4 * 8;
  }
};

/// Quad `index` of a stream of `kBits`-bit fields.
template <int kBits, class Reader>
TILEWRIGHT_DECODER auto quad_of_fields(const Reader& block, int index) {
  const int bit = index * 4 * kBits;
  auto word = block.word(bit / 32 * 4);
  if constexpr (kBits == 8) {
    return word;
  } else if constexpr (kBits == 4) {
    const auto even = word & kLowNibbles;
    const auto odd = word >> 4 & kLowNibbles;
    if (index % 2 == 0) return Reader::template pick_bytes<0x5140>(even, odd);
    return Reader::template pick_bytes<0x7362>(even, odd);
  } else {
    word >>= bit % 32;
    if (bit % 32 + 4 * kBits > 32) word |= block.word(bit / 32 * 4 + 4) << (32 - bit % 32);
    constexpr unsigned kTwo = (1U << 2 * kBits) - 1;
    constexpr unsigned kOneOfEach = ((1U << kBits) - 1) * 0x10001;
    const auto pairs = (word & kTwo) | (word >> 2 * kBits & kTwo) << 16;
    return (pairs & kOneOfEach) | (pairs >> kBits & kOneOfEach) << 8;
  }
}

constexpr bool is_ggml(WeightCode code) { return code >= WeightCode::kQ4_0; }

constexpr bool is_unsigned(WeightCode code) {
  return code >= WeightCode::kUInt2 && code <= WeightCode::kUInt8;
}

/// For plain codes, which are those that are not ggml's. On a CPU, `kFloat` may also have 32.
constexpr int bits_of(WeightCode code) {
  if (code == WeightCode::kFloat) return 16;
  if (code == WeightCode::kUInt2) return 2;
  if (code == WeightCode::kUInt3) return 3;
  return code == WeightCode::kUInt4 || code == WeightCode::kInt4 || code == WeightCode::kE2M1 ? 4
                                                                                              : 8;
}

/// The bit to flip in a signed code, which makes it an unsigned one with that bit as its zero.
constexpr unsigned sign_bit_of(WeightCode code) {
  return code == WeightCode::kInt8 || code == WeightCode::kInt4 ? 1U << (bits_of(code) - 1) : 0;
}

/// The quads of e2m1 hold twice each value, which is an integer, plus this.
inline constexpr int kE2M1Zero = 12;
inline constexpr ByteTable kE2M1Doubled({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
                                        kE2M1Zero);

/// Plain codes. Their scales and zeros are in other tensors, and the quads of e4m3 stay e4m3.
template <WeightCode kCode>
struct Block : BlockShape<kRunInputs, 4 * bits_of(kCode), 0, 0> {
  template <class Reader>
  static TILEWRIGHT_DECODER Run<Reader> decode(const Reader& block, int /*run*/) {
    const auto quad_at = [&](int index) {
      const auto fields = quad_of_fields<bits_of(kCode)>(block, index);
      if constexpr (kCode == WeightCode::kE2M1) {
        return Reader::template look_up<kE2M1Doubled>(fields);
      } else {
        return fields ^ sign_bit_of(kCode) * kEachByte;
      }
    };
    return {quad_at};
  }
};

}  // namespace tilewright
