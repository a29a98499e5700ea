// Tiles in shared memory, and the asynchronous copies that fill them.
#pragma once

#include <cuda.h>

#include <array>
#include <bit>
#include <optional>

#include "cuda/chunk.cuh"
#include "cuda/pipeline.cuh"

namespace tilewright::cuda {

inline constexpr int kSlabBytes = 128;

/// A matrix as the copy engine writes it and the tensor cores read it: in slabs of 128-byte rows,
/// with each row's vectors shuffled so that a column of them spans all banks.
template <int kRowCount, int kRowBytes>
struct alignas(8 * kSlabBytes) SwizzledTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kSlabs = ceil_div(kRowBytes, kSlabBytes);
  static constexpr int kVectorsPerSlab = kSlabBytes / kVectorBytes;
  static constexpr int kVectors = kSlabs * kVectorsPerSlab;  ///< In a row.
  static constexpr int kSlabStride = kRows * kSlabBytes;

  uint4 slabs[kSlabs][kRows][kVectorsPerSlab];

  TILEWRIGHT_DEVICE uint4& at(unsigned row, unsigned vector) {
    return slabs[vector / kVectorsPerSlab][row][(vector ^ row) % kVectorsPerSlab];
  }
};

/// Describes an array of bytes, innermost dimension first, for copies of one slab's width by
/// `box_rows`. `strides` are those of the outer dimensions. Empty if the engine cannot read it.
std::optional<CUtensorMap> describe_array(void* data, const std::array<std::uint64_t, 4>& sizes,
                                          const std::array<std::uint64_t, 3>& strides,
                                          int box_rows);

/// What one copy takes from a matrix of bytes. A box that is one slab wide may be swizzled.
struct Box {
  int64_t rows;
  int64_t bytes;
  bool is_swizzled = false;

  /// A side has at most 256 elements, so wide boxes count their columns in 2, 4 or 8 bytes.
  [[nodiscard]] int element_shift() const {
    return std::bit_width<std::uint64_t>((bytes - 1) / 256);
  }
};

/// `count` matrices, `step` bytes apart, each with `rows` rows of `width` bytes.
struct ByteMatrices {
  void* data;
  int64_t rows;
  int64_t width;
  int64_t stride;
  int64_t count = 1;
  int64_t step = 0;
};

/// The same for those.
std::optional<CUtensorMap> describe_matrices(const ByteMatrices& matrices, const Box& box);

TILEWRIGHT_DEVICE void prefetch_map(const CUtensorMap& array) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&array));
}

/// How long L2 should keep what a copy reads. The values are the hardware's cache policies.
enum class Reuse : std::uint64_t { kOnce = 0x12F0'0000'0000'0000, kOften = 0x1000'0000'0000'0000 };

/// By one thread. What lies outside the array arrives as zeros.
TILEWRIGHT_DEVICE void copy_box(void* target, const CUtensorMap& array, uint4 corner,
                                const Barrier& arrived, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(target)),
      "l"(&array), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
      "r"(arrived.address()), "l"(static_cast<std::uint64_t>(reuse))
      : "memory");
}

/// The same from matrices. `corner` is a column, a row and a matrix.
TILEWRIGHT_DEVICE void copy_box(void* target, const CUtensorMap& matrices, int3 corner,
                                const Barrier& arrived, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&matrices), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(arrived.address()),
      "l"(static_cast<std::uint64_t>(reuse))
      : "memory");
}

/// To the same place in both blocks of a cluster, each of which counts it at its own barrier.
TILEWRIGHT_DEVICE void copy_box_to_pair(void* target, const CUtensorMap& matrices, int3 corner,
                                        const Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&matrices), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(arrived.address()),
      "h"(std::uint16_t{3})
      : "memory");
}

/// Into L2. That is where writes meet too, so it may come before `await_inputs`.
TILEWRIGHT_DEVICE void prefetch_box(const CUtensorMap& matrices, int3 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&matrices),
               "r"(corner.x), "r"(corner.y), "r"(corner.z));
}

TILEWRIGHT_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Starts copying one vector if `bytes` is 16, or zeros if it is 0.
TILEWRIGHT_DEVICE void copy_or_clear(uint4& target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&target)),
               "l"(source), "r"(bytes)
               : "memory");
}

/// The same, with zeros if there is no `source`.
TILEWRIGHT_DEVICE void copy_vector(uint4& target, const void* source) {
  copy_or_clear(target, source, source == nullptr ? 0 : kVectorBytes);
}

/// The same for four bytes, which must be there.
template <class Word>
TILEWRIGHT_DEVICE void copy_word(Word& target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&target)),
               "l"(source)
               : "memory");
}

/// Waits for this thread's `copy_vector`s, and shows all its writes to the tensor cores.
TILEWRIGHT_DEVICE void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  fence_async_proxy();
}

}  // namespace tilewright::cuda
