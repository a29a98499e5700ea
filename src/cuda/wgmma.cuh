// The asynchronous matrix instructions of a group of four warps.
//
// A product has 64 rows, 16 to each warp, and 32 bytes of depth. Sums 4b to 4b + 3 of a thread are
// its part of columns 8b to 8b + 7, as in mma.cuh.
#pragma once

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

#define TILEWRIGHT_8_SUMS(i)                                                    \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
      "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define TILEWRIGHT_32_SUMS(i)                                                    \
  TILEWRIGHT_8_SUMS(i), TILEWRIGHT_8_SUMS((i) + 8), TILEWRIGHT_8_SUMS((i) + 16), \
      TILEWRIGHT_8_SUMS((i) + 24)
#define TILEWRIGHT_FIRST_32                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
  "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TILEWRIGHT_NEXT_32                                                           \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// `after_32` and `after_64` are the operands that follow that many sums and `adds`.
#define TILEWRIGHT_WGMMA_OF(types, flags, after_32, after_64, ...)                              \
  if constexpr (kColumns == 64) {                                                               \
    asm volatile(                                                                               \
        "{ .reg .pred p; setp.ne.b32 p, %32, 0; wgmma.mma_async.sync.aligned.m64n64" types      \
        " {" TILEWRIGHT_FIRST_32 "}, " after_32 ", p, 1, 1" flags "; }"                         \
        : TILEWRIGHT_32_SUMS(0)                                                                 \
        : "r"(adds ? 1 : 0), __VA_ARGS__);                                                      \
  } else {                                                                                      \
    asm volatile(                                                                               \
        "{ .reg .pred p; setp.ne.b32 p, %64, 0; wgmma.mma_async.sync.aligned.m64n128" types     \
        " {" TILEWRIGHT_FIRST_32 ", " TILEWRIGHT_NEXT_32 "}, " after_64 ", p, 1, 1" flags "; }" \
        : TILEWRIGHT_32_SUMS(0), TILEWRIGHT_32_SUMS(32)                                         \
        : "r"(adds ? 1 : 0), __VA_ARGS__);                                                      \
  }

// Only 16-bit operands take `transposes`.
#define TILEWRIGHT_WGMMA(transposes, ...)                             \
  static_assert(kColumns == 64 || kColumns == 128);                   \
  if constexpr (std::is_same_v<T, BFloat16>) {                        \
    TILEWRIGHT_WGMMA_OF("k16.f32.bf16.bf16", transposes, __VA_ARGS__) \
  } else if constexpr (std::is_same_v<T, Float16>) {                  \
    TILEWRIGHT_WGMMA_OF("k16.f32.f16.f16", transposes, __VA_ARGS__)   \
  } else {                                                            \
    TILEWRIGHT_WGMMA_OF("k32.f32.e4m3.e4m3", "", __VA_ARGS__)         \
  }

/// Starts sums (+)= left · rightᵀ, with depth along the rows of both tiles.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply(float* sums, std::uint64_t left, std::uint64_t right,
                                      bool adds) {
  TILEWRIGHT_WGMMA(", 0, 0", "%33, %34", "%65, %66", "l"(left), "l"(right))
}

/// Starts sums (+)= left · right, with `left` in registers. Depth runs down a 16-bit tile; an fp8
/// tile cannot be read that way, and must hold the transpose.
template <class T, int kColumns>
TILEWRIGHT_DEVICE void group_multiply(float* sums, const unsigned* left, std::uint64_t right,
                                      bool adds){
    TILEWRIGHT_WGMMA(", 1", "{%33, %34, %35, %36}, %37", "{%65, %66, %67, %68}, %69", "r"(left[0]),
                     "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))}
#undef TILEWRIGHT_WGMMA
#undef TILEWRIGHT_WGMMA_OF
#undef TILEWRIGHT_NEXT_32
#undef TILEWRIGHT_FIRST_32
#undef TILEWRIGHT_32_SUMS
#undef TILEWRIGHT_8_SUMS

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
