// The asynchronous matrix instructions of a group of four warps.
//
// A product has 64 rows, 16 to each warp, and 32 bytes of depth. Sums 4b to 4b + 3 of a thread are
// its part of columns 8b to 8b + 7, as in mma.cuh.
#pragma once

#include <bit>

#include "cuda/tma.cuh"

namespace tilewright::cuda {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarp;
inline constexpr int kGroupRows = 64;
inline constexpr int kDepthBytes = 32;

/// Names a place in a `SwizzledTile`.
class TileOperand {
 public:
  template <class Tile>
  TILEWRIGHT_DEVICE explicit TileOperand(const Tile& tile)
      : low_(shared_address(&tile) / kVectorBytes | Tile::kSlabStride / kVectorBytes << 16),
        slab_stride_(Tile::kSlabStride) {}

  /// The descriptor of what starts `byte` into `row`, which is a multiple of 8.
  [[nodiscard]] TILEWRIGHT_DEVICE std::uint64_t at(int row, int byte) const {
    constexpr std::uint64_t kSwizzledGroupsOf8Rows = 1U << 30 | 8 * kSlabBytes / kVectorBytes;
    const int offset = byte / kSlabBytes * slab_stride_ + row * kSlabBytes + byte % kSlabBytes;
    return kSwizzledGroupsOf8Rows << 32 | (low_ + offset / kVectorBytes);
  }

 private:
  unsigned low_;
  int slab_stride_;
};

// clang-format off
#define TILEWRIGHT_8_SUMS(c, i)                                           \
  c(sums[i]), c(sums[(i) + 1]), c(sums[(i) + 2]), c(sums[(i) + 3]),       \
  c(sums[(i) + 4]), c(sums[(i) + 5]), c(sums[(i) + 6]), c(sums[(i) + 7])
#define TILEWRIGHT_16_SUMS(c, i) TILEWRIGHT_8_SUMS(c, i), TILEWRIGHT_8_SUMS(c, (i) + 8)
#define TILEWRIGHT_32_SUMS(c, i) TILEWRIGHT_16_SUMS(c, i), TILEWRIGHT_16_SUMS(c, (i) + 16)
#define TILEWRIGHT_64_SUMS(c, i) TILEWRIGHT_32_SUMS(c, i), TILEWRIGHT_32_SUMS(c, (i) + 32)
#define TILEWRIGHT_128_SUMS(c, i) TILEWRIGHT_64_SUMS(c, i), TILEWRIGHT_64_SUMS(c, (i) + 64)

#define TILEWRIGHT_DECADE(d) \
  ", %" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9"
#define TILEWRIGHT_8_NAMES "%0, %1, %2, %3, %4, %5, %6, %7"
#define TILEWRIGHT_16_NAMES TILEWRIGHT_8_NAMES ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TILEWRIGHT_32_NAMES TILEWRIGHT_16_NAMES ", %16, %17, %18, %19" TILEWRIGHT_DECADE(2) ", %30, %31"
#define TILEWRIGHT_64_NAMES TILEWRIGHT_32_NAMES ", %32, %33, %34, %35, %36, %37, %38, %39" \
  TILEWRIGHT_DECADE(4) TILEWRIGHT_DECADE(5) ", %60, %61, %62, %63"
#define TILEWRIGHT_128_NAMES TILEWRIGHT_64_NAMES ", %64, %65, %66, %67, %68, %69"          \
  TILEWRIGHT_DECADE(7) TILEWRIGHT_DECADE(8) TILEWRIGHT_DECADE(9) TILEWRIGHT_DECADE(10)     \
  TILEWRIGHT_DECADE(11) ", %120, %121, %122, %123, %124, %125, %126, %127"

// The two places that `left` can be in, given the numbers of the operands after `adds`.
#define TILEWRIGHT_IN_TILE(a, b, c, d, e) "%" #a ", %" #b
#define TILEWRIGHT_IN_REGISTERS(a, b, c, d, e) "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e

#define TILEWRIGHT_WGMMA_FOR(columns, count, operands, c, types, flags, ...)                     \
  if constexpr (kColumns == (columns)) {                                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #count ", 0;"                                \
                 " wgmma.mma_async.sync.aligned.m64n" #columns types                             \
                 " {" TILEWRIGHT_##count##_NAMES "}, " operands ", p" flags "; }"                \
                 : TILEWRIGHT_##count##_SUMS(c, 0) : "r"(adds ? 1 : 0), __VA_ARGS__);            \
  }
#define TILEWRIGHT_WGMMA_OF(place, ...)                                         \
  TILEWRIGHT_WGMMA_FOR(16, 8, place(9, 10, 11, 12, 13), __VA_ARGS__)            \
  TILEWRIGHT_WGMMA_FOR(32, 16, place(17, 18, 19, 20, 21), __VA_ARGS__)          \
  TILEWRIGHT_WGMMA_FOR(64, 32, place(33, 34, 35, 36, 37), __VA_ARGS__)          \
  TILEWRIGHT_WGMMA_FOR(128, 64, place(65, 66, 67, 68, 69), __VA_ARGS__)         \
  TILEWRIGHT_WGMMA_FOR(256, 128, place(129, 130, 131, 132, 133), __VA_ARGS__)

// Only 16-bit operands take `transposes`.
#define TILEWRIGHT_WGMMA(place, transposes, ...)                                                 \
  static_assert(kColumns >= 16 && kColumns <= 256 && std::has_single_bit(unsigned{kColumns}));   \
  if constexpr (std::is_same_v<T, BFloat16>) {                                                   \
    TILEWRIGHT_WGMMA_OF(place, "+f", "k16.f32.bf16.bf16", ", 1, 1" transposes, __VA_ARGS__)      \
  } else if constexpr (std::is_same_v<T, Float16>) {                                             \
    TILEWRIGHT_WGMMA_OF(place, "+f", "k16.f32.f16.f16", ", 1, 1" transposes, __VA_ARGS__)        \
  } else if constexpr (std::is_same_v<T, Float8E4M3>) {                                          \
    TILEWRIGHT_WGMMA_OF(place, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__)                 \
  } else {                                                                                       \
    TILEWRIGHT_WGMMA_OF(place, "+r", "k32.s32.s8.s8", "", __VA_ARGS__)                           \
  }
#define TILEWRIGHT_WGMMA_FROM_REGISTERS(transposes)                                              \
  TILEWRIGHT_WGMMA(TILEWRIGHT_IN_REGISTERS, transposes, "r"(left[0]), "r"(left[1]), "r"(left[2]), \
                   "r"(left[3]), "l"(right))

template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, std::int8_t>, int, float>;

/// Starts sums (+)= left · rightᵀ, with depth along the rows of both tiles.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply(SumOf<T>* sums, std::uint64_t left, std::uint64_t right,
                                      bool adds) {
  TILEWRIGHT_WGMMA(TILEWRIGHT_IN_TILE, ", 0, 0", "l"(left), "l"(right))
}

/// The same, with depth running down `left`, a 16-bit tile.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply_transposed(SumOf<T>* sums, std::uint64_t left,
                                                 std::uint64_t right, bool adds) {
  TILEWRIGHT_WGMMA(TILEWRIGHT_IN_TILE, ", 1, 0", "l"(left), "l"(right))
}

/// The first, with `left` in registers.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply(SumOf<T>* sums, const unsigned* left, std::uint64_t right,
                                      bool adds) {
  TILEWRIGHT_WGMMA_FROM_REGISTERS(", 0")
}

/// Starts sums (+)= left · right. Depth runs down a 16-bit tile; an fp8 tile cannot be read that
/// way, and must hold the transpose.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply_down(SumOf<T>* sums, const unsigned* left,
                                           std::uint64_t right, bool adds) {
  TILEWRIGHT_WGMMA_FROM_REGISTERS(", 1")
}

/// The same, with `left` in a tile.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply_down(SumOf<T>* sums, std::uint64_t left, std::uint64_t right,
                                           bool adds) {
  TILEWRIGHT_WGMMA(TILEWRIGHT_IN_TILE, ", 0, 1", "l"(left), "l"(right))
}  // clang-format on

/// These two go around a batch of products.
TILEWRIGHT_DEVICE void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
TILEWRIGHT_DEVICE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until only the last `kPending` batches are still running.
template <int kPending>
TILEWRIGHT_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// A group gives registers back to the block, or waits to take more.
template <int kEach>
TILEWRIGHT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kEach));
}
template <int kEach>
TILEWRIGHT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
}

}  // namespace tilewright::cuda
