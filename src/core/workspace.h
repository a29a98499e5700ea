// Host scratch memory that stops allocating once it has seen a thread's largest call.
#pragma once

#include <utility>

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
  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(shared_.take(1, count * sizeof(T)).first);
  }

  template <class T>
  PerWorker<T> take_each(int workers, int64_t count) {
    const auto [first, stride] = per_worker_.take(workers, count * sizeof(T));
    return {first, stride};
  }

 private:
  struct Arena;

  /// One call's use of an arena, which has a lane of memory for each worker.
  class Loan {
   public:
    explicit Loan(Arena& arena);
    ~Loan();
    Loan(const Loan&) = delete;
    Loan(Loan&&) = delete;
    Loan& operator=(const Loan&) = delete;
    Loan& operator=(Loan&&) = delete;

    /// The first lane's bytes, and the stride to the next lane's.
    std::pair<std::byte*, int64_t> take(int lanes, int64_t bytes);

   private:
    Arena& arena_;
    int64_t used_ = 0;
  };

  static Arena& thread_arena(bool per_worker);

  Loan shared_{thread_arena(false)};
  Loan per_worker_{thread_arena(true)};
};

}  // namespace tilewright
