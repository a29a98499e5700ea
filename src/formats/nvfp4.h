// NVFP4: 4-bit floats, with an e4m3 scale for each block of 16 and one f32 scale for the tensor.
#pragma once

#include "formats/fp8.h"

namespace tilewright {

inline constexpr int kNvfp4Block = 16;

/// 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign in bit 3. It has no infinity and no NaN.
struct Float4E2M1 {
  static constexpr float kLargest = 6.0F;
};

/// The nearest code, ties to even, saturating. Over 0 to 2, 2 to 4 and 4 to 6 it is a line in
/// |value|, and the least of the three everywhere; adding 2²³ rounds each in the low bits.
template <class Int, class Float>
TILEWRIGHT_INLINE Int encode_float4(Float value) {
  constexpr float kAligner = 1 << 23;
  const auto least = [](Int a, Int b) { return a < b ? a : b; };
  const auto size = std::bit_cast<Float>(std::bit_cast<Int>(value) & 0x7FFFFFFF);
  const auto line = [&](float slope, float start) {
    return std::bit_cast<Int>(size * slope + (kAligner + start));
  };
  const Int code = least(least(line(2, 0), line(1, 2)),
                         least(line(0.5F, 4), Int{} + std::bit_cast<int>(kAligner + 7)));
  return (code & 7) | (std::bit_cast<Int>(value) >> 28 & 8);
}

/// A matrix of block scales, in tiles of 128 rows by 4 blocks. Within a tile, rows 32 apart are
/// neighbours.
struct BlockScales {
  static constexpr int kTileRows = 128;
  static constexpr int kTileColumns = 4;

  Float8E4M3* data = nullptr;
  int64_t columns = 0;
  int64_t first_row = 0;
  float global_scale = 1.0F;

  TILEWRIGHT_INLINE explicit operator bool() const { return data != nullptr; }

  /// A token's first scale.
  [[nodiscard]] TILEWRIGHT_INLINE Float8E4M3* row_of(std::uint64_t token) const {
    const std::uint64_t row = first_row + token;
    return data + row / kTileRows * columns * kTileRows + row % 32 * 16 +
           row / 32 % 4 * kTileColumns;
  }

  /// How far from there the scale of `block` is.
  template <class Unsigned>
  [[nodiscard]] static TILEWRIGHT_INLINE Unsigned offset_of(Unsigned block) {
    return block / kTileColumns * (kTileColumns * kTileRows) + block % kTileColumns;
  }

  [[nodiscard]] TILEWRIGHT_INLINE Float8E4M3& at(std::uint64_t token, std::uint64_t block) const {
    return row_of(token)[offset_of(block)];
  }
};

}  // namespace tilewright
