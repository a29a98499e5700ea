// Exchanges among the blocks of a cluster. Each writes only its own shared memory, and reads all.
#pragma once

#include "cuda/warp.cuh"

namespace tilewright::cuda {

inline constexpr int kMaxClusterBlocks = 8;

TILEWRIGHT_DEVICE int cluster_blocks() {
  int count = 0;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
  return count;
}

TILEWRIGHT_DEVICE int cluster_block() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// `block`'s copy of a variable in shared memory.
template <class T>
TILEWRIGHT_DEVICE const T& in_block(const T& variable, int block) {
  const T* address = &variable;
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(block));
  return *address;
}

/// Waits for the cluster's threads that have not exited. It orders shared memory only, which spares
/// a wait for L2 and keeps L1.
TILEWRIGHT_DEVICE void meet_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

TILEWRIGHT_DEVICE void sync_cluster() {
  __syncthreads();
  if (cluster_blocks() > 1) meet_cluster();
}

/// Calls `visit(block, value)` with each block's copy of a variable in shared memory.
template <class T, class Visit>
TILEWRIGHT_DEVICE void for_each_copy(T& variable, const Visit& visit) {
  T copies[kMaxClusterBlocks] = {};
#pragma unroll
  for (int block = 0; block < kMaxClusterBlocks; ++block) {
    if (block >= cluster_blocks()) continue;
    copies[block] = in_block(variable, block);
  }
#pragma unroll
  for (int block = 0; block < kMaxClusterBlocks; ++block) {
    if (block < cluster_blocks()) visit(block, copies[block]);
  }
}

/// Shared memory for combining a value from each warp of a cluster, whose blocks have 32 warps.
/// It is used once. Reading another block's memory is slow, so only one warp of each does.
template <class T>
class WarpGather {
 public:
  TILEWRIGHT_DEVICE static int warps() { return cluster_blocks() * kWarp; }
  TILEWRIGHT_DEVICE static int own_warp() { return cluster_block() * kWarp + warp_index(); }

  /// All threads of the cluster call this. In the first warp of each block, lane w then calls
  /// `visit(block, value)` for warp w of every block, and `finish()` for its own block's warp w.
  template <class Visit, class Finish>
  TILEWRIGHT_DEVICE T exchange(const T& own, const Visit& visit, const Finish& finish) {
    if (lane_index() == 0) values_[threadIdx.x / kWarp] = own;
    sync_cluster();
    if (threadIdx.x < kWarp) {
      for_each_copy(values_[threadIdx.x], visit);
      results_[threadIdx.x] = finish();
    }
    __syncthreads();
    return results_[threadIdx.x / kWarp];
  }

 private:
  T values_[kWarp];
  T results_[kWarp];
};

}  // namespace tilewright::cuda
