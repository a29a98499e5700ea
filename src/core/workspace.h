// Host scratch memory that stops allocating once it has seen a thread's largest call.
#pragma once

#include "core/common.h"

namespace tilewright {

/// An array for each worker of a parallel loop.
template <class T>
class PerWorker {
 public:
  PerWorker() = default;
  PerWorker(std::byte* first, int64_t stride) : first_(first), stride_(stride) {}
  T* operator[](int worker) const { return reinterpret_cast<T*>(first_ + worker * stride_); }

 private:
  std::byte* first_ = nullptr;
  int64_t stride_ = 0;
};

/// Lends out the calling thread's scratch memory until it goes out of scope. Arrays start on a
/// cache line and hold leftovers of earlier calls. A thread has one workspace at a time.
///
/// Kernels take all that they need before they write or start workers, so running out of memory
/// changes nothing.
class Workspace {
 public:
  Workspace();
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace(Workspace&&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  Workspace& operator=(Workspace&&) = delete;

  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

  template <class T>
  PerWorker<T> take_each(int workers, int64_t count) {
    const int64_t stride = round_up(count * sizeof(T), kCacheLine);
    return {take_bytes(stride * workers), stride};
  }

 private:
  struct Arena;

  static Arena& thread_arena();
  std::byte* take_bytes(int64_t bytes);

  Arena& arena_;
  int64_t used_ = 0;
};

}  // namespace tilewright
