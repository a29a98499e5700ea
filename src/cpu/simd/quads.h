// Vectors of quads: words of four bytes, each for one channel.
#pragma once

#include <array>
#include <utility>

#include "cpu/simd/simd.h"
#include "formats/weights/block.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// A vector whose lane i is `word_at(i)`.
template <class WordAt>
TILEWRIGHT_INLINE U32 make_words(const WordAt& word_at) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return U32{static_cast<std::uint32_t>(word_at(kLane))...};
  }(std::make_integer_sequence<int, kLanes>{});
}

TILEWRIGHT_INLINE U32 load_quads(const void* source) { return U32(load_words(source, Full{})); }
TILEWRIGHT_INLINE void store_quads(void* target, U32 quads) {
  store_words(target, I32(quads), Full{});
}

/// The operations that the decoders in formats/weights/ are written in.
struct QuadLanes {
  using Word = U32;
  using Float = F32;

  static TILEWRIGHT_INLINE F32 to_float(U32 words) {
    return __builtin_convertvector(I32(words), F32);
  }
  static TILEWRIGHT_INLINE F32 from_half(U32 words) { return from_float16(low_halves(words)); }

  template <unsigned kOrder>
  static TILEWRIGHT_INLINE U32 pick_bytes(U32 a, U32 b) {
    using Bytes = std::uint8_t __attribute__((vector_size(sizeof(U32))));
    constexpr auto kSource = [](int byte) {
      const int picked = kOrder >> byte % 4 * 4 & 7;
      return byte / 4 * 4 + picked % 4 + picked / 4 * 4 * kLanes;
    };
    return [&]<int... kByte>(std::integer_sequence<int, kByte...>) {
      return U32(__builtin_shufflevector(Bytes(a), Bytes(b), kSource(kByte)...));
    }(std::make_integer_sequence<int, sizeof(U32)>{});
  }

  template <ByteTable kTable>
  static TILEWRIGHT_INLINE U32 look_up(U32 indices) {
    return shuffle_bytes(make_words([](int lane) { return kTable.words[lane % 4]; }), indices);
  }

  static TILEWRIGHT_INLINE U32 gather(const unsigned* table, U32 indices) {
    return gather_words(table, indices);
  }
};

/// The quad in the low (0) or high (1) nibbles of `words`.
template <bool kE2M1>
TILEWRIGHT_INLINE U32 quad_of_nibbles(U32 words, int which) {
  const U32 codes = words >> 4 * which & kLowNibbles;
  return kE2M1 ? QuadLanes::look_up<kE2M1Doubled>(codes) : codes;
}

/// Adding this float to an integer of up to 22 bits leaves that in the low bits.
inline constexpr float kIntegerAligner = 1 << 23;

/// `kIntegerAligner` + byte `kIndex` of each quad.
template <int kIndex>
TILEWRIGHT_INLINE F32 aligned_byte(U32 quads) {
  return F32(QuadLanes::pick_bytes<0x7440 + kIndex>(quads, U32(splat(kIntegerAligner))));
}

/// Byte `index` of each quad, as `load_quickly` decodes e4m3.
TILEWRIGHT_INLINE F32 e4m3_of_quads(U32 quads, int index) {
  using Shorts = std::int16_t __attribute__((vector_size(sizeof(U32))));
  using Longs = std::int64_t __attribute__((vector_size(sizeof(U32))));
  // Each 16 bytes give four channels of one input and then of the next, in the high bytes.
  const U32 order = make_words([&](int lane) {
    const unsigned first = lane % 2 * 8 + lane / 2 % 2 + index / 2 * 2;
    return 0x00800080 | first << 8 | (first + 4) << 24;
  });
  const auto shorts = Longs(e4m3_as_float16<Shorts>(Shorts(shuffle_bytes(quads, order)) >> 1));
  return [&]<int... kLong>(std::integer_sequence<int, kLong...>) {
    const Longs sorted =
        __builtin_shufflevector(shorts, shorts, (2 * kLong)..., (2 * kLong + 1)...);
    return from_float16(
        index % 2 == 0 ? Halves(__builtin_shufflevector(sorted, sorted, kLong...))
                       : Halves(__builtin_shufflevector(sorted, sorted, (kLanes / 4 + kLong)...)));
  }(std::make_integer_sequence<int, kLanes / 4>{});
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
