// One token of DeepSeek-V4's K cache: tiles of e4m3 with power-of-two scales, then bf16 rope.
#pragma once

#include "formats/fp8.h"

namespace tilewright {

struct LatentToken {
  static constexpr int kTile = 64;
  static constexpr int kTiles = 7;
  static constexpr int kValues = kTiles * kTile;
  static constexpr int kRope = 64;
  static constexpr int kRopeBytes = kRope * sizeof(BFloat16);
  static constexpr int kWidth = kValues + kRope;
  /// In a page.
  static constexpr int kDataBytes = kValues + kRopeBytes;
  static constexpr int kScaleBytes = 8;

  Float8E4M3* values = nullptr;
  std::byte* rope = nullptr;  ///< A page need not align it.
  std::uint8_t* scales = nullptr;

  /// The scale byte of a tile whose largest magnitude is `largest`. It comes from the bits, since
  /// an approximate logarithm errs when the magnitude is 448 times a power of two.
  TILEWRIGHT_INLINE static int scale_for(float largest) {
    constexpr int kFloor = std::bit_cast<int>(1e-8F);
    const int bits = std::bit_cast<int>(largest) & 0x7FFFFFFF;
    // 448 is 1.75 · 2^8, so a mantissa past 1.75 carries into the exponent.
    return static_cast<int>(((bits > kFloor ? bits : kFloor) + 0x1FFFFFU) >> 23) - 8;
  }

  /// What takes a value to the one that is stored under the byte `scale`.
  TILEWRIGHT_INLINE static float inverse_of(int scale) {
    return std::bit_cast<float>((254 - scale) << 23);
  }
};

}  // namespace tilewright
