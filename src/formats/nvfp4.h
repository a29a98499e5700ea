// NVFP4: 4-bit floats, with an e4m3 scale for each block of 16 and one f32 scale for the tensor.
#pragma once

#include "formats/fp8.h"

namespace tilewright {

inline constexpr int kNvfp4Block = 16;

/// 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign in bit 3. It has no infinity and no NaN.
struct Float4E2M1 {
  static constexpr int kMantissaBits = 1;
  static constexpr int kBias = 1;
  static constexpr int kMaxCode = 7;
  static constexpr float kLargest = 6.0F;
};

/// The nearest code, as `encode_magnitude` finds it.
template <class Int, class Float>
TILEWRIGHT_INLINE Int encode_float4(Float value) {
  return encode_magnitude<Float4E2M1, Int>(value) | (std::bit_cast<Int>(value) >> 28 & 8);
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

  [[nodiscard]] TILEWRIGHT_INLINE Float8E4M3& at(std::uint64_t token, std::uint64_t block) const {
    const std::uint64_t row = first_row + token;
    return data[(row / kTileRows * columns + block / kTileColumns * kTileColumns) * kTileRows +
                row % 32 * 16 + row / 32 % 4 * kTileColumns + block % kTileColumns];
  }
};

}  // namespace tilewright
