// In every format, what 64 channels need for a stretch of inputs is a rectangle of each tensor.
// Kernels copy those rectangles to shared memory as they are, and decode them there.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/tma.cuh"
#include "ops/quantized_linear/weight.h"

namespace tilewright::cuda {

/// Where 64 channels are in a stack of matrices.
struct PartPlace {
  int matrix;
  int first_channel;  ///< A multiple of 64.
};

/// A rectangle that moves over a matrix of bytes. What lies outside the matrix arrives as zeros.
struct Window {
  /// How far it moves for each `period` of channels, or of inputs.
  struct Axis {
    Divisor period;
    int rows = 0;
    int bytes = 0;
  };

  CUtensorMap map;
  ByteRows source;
  int64_t matrix_step = 0;  ///< In a stack.
  int source_rows = 0;
  Axis channels;
  Axis inputs;
  int rows = 0;
  Divisor vectors;  ///< Copied from each row.
  int pitch = 0;    ///< Of the copy.
  int offset = 0;   ///< Of the first part's copy in a stage.
  int bytes = 0;    ///< From there to the next part's.
  int element_shift = 0;
  bool has_map = false;
  bool is_swizzled = false;
  /// Whether a byte's address stays the same modulo 16, so that whole vectors can be copied from
  /// anywhere. The pitch then equals the stride modulo 16. Otherwise rows of the copy are aligned.
  bool keeps_phase = false;

  TILEWRIGHT_INLINE explicit operator bool() const { return rows > 0; }

  /// The first byte and row, and the matrix.
  [[nodiscard]] TILEWRIGHT_DEVICE int3 corner(PartPlace part, int input) const {
    const int across = part.first_channel / channels.period;
    const int along = input / inputs.period;
    return {across * channels.bytes + along * inputs.bytes,
            across * channels.rows + along * inputs.rows, part.matrix};
  }

  /// Where the byte at `corner` lands in the copy.
  [[nodiscard]] TILEWRIGHT_DEVICE int phase(int3 corner) const {
    return keeps_phase ? phase_of(address(corner, 0)) : 0;
  }

  /// `corner` for the copy engine.
  [[nodiscard]] TILEWRIGHT_DEVICE int3 box_corner(int3 corner) const {
    return {(corner.x & -kVectorBytes) >> element_shift, corner.y, corner.z};
  }

  /// Without the copy engine: starts this thread's share of a copy to `target` in shared memory.
  TILEWRIGHT_DEVICE void copy(int target, int3 corner, int thread, int threads) const {
    const int start = target + phase(corner);
    for (int index = thread; index < rows * vectors.value(); index += threads) {
      const int row = index / vectors;
      const int vector = index % vectors;
      const std::byte* const first = address(corner, row);
      const int byte = vector * kVectorBytes - (keeps_phase ? phase_of(first) : 0);
      const int rest = static_cast<int>(source.width) - corner.x - byte;
      const int place = row * pitch + (is_swizzled ? byte ^ row % 8 * kVectorBytes : byte);
      copy_anywhere(start + place, first + byte, corner.y + row < source_rows ? rest : 0);
    }
  }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE const std::byte* address(int3 corner, int row) const {
    return source.row(corner.y + row) + corner.x + corner.z * matrix_step;
  }

  TILEWRIGHT_DEVICE static int phase_of(const std::byte* address) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % kVectorBytes);
  }

  /// A vector, with zeros after its first `present` bytes. Only those are read.
  TILEWRIGHT_DEVICE static void copy_anywhere(int target, const std::byte* from, int present) {
    if (present >= kVectorBytes && phase_of(from) == 0)
      return copy_vector(shared_at<uint4>(target), from);
#pragma unroll 1
    for (int word = 0; word < kVectorBytes; word += 4) {
      if (present >= word + 4 && phase_of(from) % 4 == 0) {
        copy_word(shared_at<unsigned>(target + word), from + word);
      } else {
        unsigned bits = 0;
#pragma unroll
        for (int byte = 0; byte < 4; ++byte) {
          if (word + byte < present) bits |= static_cast<unsigned>(from[word + byte]) << 8 * byte;
        }
        shared_at<unsigned>(target + word) = bits;
      }
    }
  }
};

}  // namespace tilewright::cuda
