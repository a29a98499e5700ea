// Turns 16 rows into the lines of a panel, in registers.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/panel_copy.h"
#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Calls `function` with an integer type as wide as the group that a channel keeps together.
template <class Function>
void visit_group(DType dtype, const Function& function) {
  const int64_t bytes = group_depth(dtype) * size_of(dtype);
  if (bytes == 4) return function.template operator()<std::uint32_t>();
  if (bytes == 2) return function.template operator()<std::uint16_t>();
  function.template operator()<std::uint8_t>();
}

// AVX2 shuffles only within 16 bytes, so a wider vector would gain nothing there.
template <class Unit, int kSize = kLanes == kPanelWidth ? kPanelWidth * sizeof(Unit) : 16>
struct Vector {
  static constexpr int kBytes = kSize;
  static constexpr int kCount = kBytes / sizeof(Unit);
  using Type __attribute__((vector_size(kBytes))) = Unit;

  static Type load(const std::byte* source) {
    Type vector;
    std::memcpy(&vector, source, kBytes);
    return vector;
  }
  static void store(std::byte* target, Type vector) { std::memcpy(target, &vector, kBytes); }

  // a0 b0 a1 b1 …, from the first (0) or second (1) halves.
  template <int kHalf>
  static Type zip(Type a, Type b) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(a, b,
                                     (kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...);
    }(std::make_integer_sequence<int, kCount>{});
  }

  // The even (0) or odd (1) elements of a, and then of b.
  template <int kParity>
  static Type unzip(Type a, Type b) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(a, b, (2 * kLane + kParity)...);
    }(std::make_integer_sequence<int, kCount>{});
  }

  // The other way round: log₂n rounds of unzipping neighbours transpose rows of n elements.
  template <int kColumns, int kVectors>
  static TILEWRIGHT_INLINE void transpose_columns(Type (&block)[kVectors]) {
    TILEWRIGHT_UNROLL
    for (int round = 1; round < kColumns; round *= 2) {
      Type parted[kVectors];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kVectors / 2; ++i) {
        parted[i] = unzip<0>(block[2 * i], block[2 * i + 1]);
        parted[i + kVectors / 2] = unzip<1>(block[2 * i], block[2 * i + 1]);
      }
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kVectors; ++i) block[i] = parted[i];
    }
  }

  // log₂n rounds of zipping vector i with the one half the block further on transpose n rows.
  template <int kRows = kCount, int kVectors>
  static TILEWRIGHT_INLINE void transpose(Type (&block)[kVectors]) {
    TILEWRIGHT_UNROLL
    for (int round = 1; round < kRows; round *= 2) {
      Type zipped[kVectors];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kVectors / 2; ++i) {
        zipped[2 * i] = zip<0>(block[i], block[i + kVectors / 2]);
        zipped[2 * i + 1] = zip<1>(block[i], block[i + kVectors / 2]);
      }
      TILEWRIGHT_UNROLL
      for (int i = 0; i < kVectors; ++i) block[i] = zipped[i];
    }
  }
};

/// Whether one instruction picks any `Unit`s out of two cache lines.
template <class Unit>
inline constexpr bool kShufflesLines =
#ifdef __AVX512VBMI__
    true;
#else
    kLanes == kPanelWidth && sizeof(Unit) > 1;
#endif

/// Transposes 16 consecutive rows of `kRowBytes`, which is a power of two.
template <class Group, int kRowBytes>
TILEWRIGHT_INLINE void transpose_block(std::byte* target, const std::byte* rows) {
  using V = std::conditional_t<kShufflesLines<Group>, Vector<Group, kCacheLine>, Vector<Group>>;
  constexpr int kColumns = kRowBytes / sizeof(Group);
  constexpr int kVectors = kPanelWidth * kRowBytes / V::kBytes;
  typename V::Type block[kVectors];
  TILEWRIGHT_UNROLL
  for (int i = 0; i < kVectors; ++i) block[i] = V::load(rows + i * V::kBytes);
  if constexpr (kShufflesLines<Group> && kColumns < kPanelWidth) {
    V::template transpose_columns<kColumns>(block);
  } else {
    V::template transpose<kPanelWidth>(block);
  }
  TILEWRIGHT_UNROLL
  for (int i = 0; i < kVectors; ++i) V::store(target + i * V::kBytes, block[i]);
}

/// Transposes the first `kWanted` of a line's bytes of each row, from `offset` on, and may read all
/// of them. Rows that are a power of two apart evict each other from L1, so a row's line is used up
/// before the next rows are touched.
template <class Group, int kWanted = kCacheLine>
TILEWRIGHT_INLINE void transpose_slice(std::byte* target, const ChannelRows& rows, int64_t offset) {
  using V = Vector<Group>;
  TILEWRIGHT_UNROLL
  for (int channel = 0; channel < kPanelWidth; channel += V::kCount) {
    TILEWRIGHT_UNROLL
    for (int byte = 0; byte < kWanted; byte += V::kBytes) {
      typename V::Type block[V::kCount];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < V::kCount; ++i) block[i] = V::load(rows[channel + i] + offset + byte);
      V::transpose(block);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < V::kCount; ++i) {
        if (byte + i * int{sizeof(Group)} >= kWanted) continue;
        V::store(target + byte * kPanelWidth + (i * kPanelWidth + channel) * sizeof(Group),
                 block[i]);
      }
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
