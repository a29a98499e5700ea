// The GPU's packed layout. 8-bit codes stay as in `kRows`. 4-bit codes are reordered within each
// whole vector of a row, so that `load_matrices` hands a lane its own part of two operands:
// nibble i of word t has input 8i + 2t, and nibble 4 + i has the next.
#pragma once

#include "cuda/chunk.cuh"

namespace tilewright::cuda {

/// A nibble in each half of a word.
inline constexpr unsigned kNibblePair = 0x000F000F;

/// Whether the vector that holds `byte` of a row of `width` bytes is reordered.
TILEWRIGHT_DEVICE bool is_reordered(int byte, int64_t width) {
  return (byte | (kVectorBytes - 1)) < width;
}

/// The input that field `index` of a reordered vector holds.
TILEWRIGHT_DEVICE int packed_input(int index) {
  return index % 4 * 8 + index / 8 * 2 + index / 4 % 2;
}

/// The codes of inputs 16 `half` + 8 `eight` + 4w and the next three, one to a byte, from words 2w
/// and 2w + 1 of a vector.
TILEWRIGHT_DEVICE unsigned packed_quad(uint2 words, int half, int eight) {
  return __byte_perm(words.x, words.y, 0x6420 + half * 0x1111) >> eight * 4 & 0x0F0F0F0F;
}

}  // namespace tilewright::cuda
