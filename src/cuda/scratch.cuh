// Device scratch memory that stops allocating once it has seen a stream's largest call.
#pragma once

#include <mutex>
#include <utility>

#include "core/common.h"
#include "cuda/device.cuh"

namespace tilewright::cuda {

/// Lends memory to the kernels that are launched on `stream` while this is in scope.
///
/// A stream runs its kernels in turn, so they all share one block. A graph can be replayed on any
/// stream, so it gets blocks of its own, which serve other graphs once it is destroyed.
class Scratch {
 public:
  static constexpr int kCounters = 1024;

  Scratch(cudaStream_t stream, int64_t bytes);

  /// Zeros, which a kernel must leave as zeros.
  [[nodiscard]] unsigned* counters() const { return reinterpret_cast<unsigned*>(block_); }

  /// Leftovers of earlier calls.
  [[nodiscard]] std::byte* data() const { return block_ + kCounters * sizeof(unsigned); }

 private:
  std::unique_lock<std::mutex> lock_;  // Keeps another thread's kernels from coming between.
  std::byte* block_;
};

/// Cuts scratch into arrays, before there is any.
class ScratchLayout {
 public:
  /// Returns where the array starts.
  int64_t add(int64_t bytes) {
    constexpr int64_t kAlignment = 256;
    return std::exchange(bytes_, round_up(bytes_ + bytes, kAlignment));
  }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

}  // namespace tilewright::cuda
