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

/// Memory that kernels take arrays from. Arrays start on a cache line and hold leftovers.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(take_shared(count * sizeof(T)));
  }

  template <class T>
  PerWorker<T> take_each(int workers, int64_t count) {
    const auto [first, stride] = take_lanes(workers, count * sizeof(T));
    return {first, stride};
  }

 protected:
  ~Scratch() = default;

 private:
  virtual std::byte* take_shared(int64_t bytes) = 0;
  /// The first lane's bytes, and the stride to the next lane's.
  virtual std::pair<std::byte*, int64_t> take_lanes(int lanes, int64_t bytes) = 0;
};

/// Hands out a block of memory piece by piece, which a worker may do because it cannot fail. With
/// no block, it measures how large one has to be.
class Slab final : public Scratch {
 public:
  explicit Slab(std::byte* block = nullptr) : block_(block) {}

  [[nodiscard]] int64_t used() const { return used_; }

 private:
  std::byte* take_shared(int64_t bytes) override {
    const int64_t offset = std::exchange(used_, used_ + round_up(bytes, kCacheLine));
    return block_ == nullptr ? nullptr : block_ + offset;
  }
  std::pair<std::byte*, int64_t> take_lanes(int lanes, int64_t bytes) override {
    const int64_t stride = round_up(bytes, kCacheLine);
    return {take_shared(lanes * stride), stride};
  }

  std::byte* block_;
  int64_t used_ = 0;
};

/// Lends out the calling thread's scratch memory until it goes out of scope. A thread has one
/// workspace at a time.
///
/// Kernels take all that they need before they write or start workers, so running out of memory
/// changes nothing.
class Workspace final : public Scratch {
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

    std::pair<std::byte*, int64_t> take(int lanes, int64_t bytes);

   private:
    Arena& arena_;
    int64_t used_ = 0;
  };

  std::byte* take_shared(int64_t bytes) override { return shared_.take(1, bytes).first; }
  std::pair<std::byte*, int64_t> take_lanes(int lanes, int64_t bytes) override {
    return per_worker_.take(lanes, bytes);
  }

  static Arena& thread_arena(bool per_worker);

  Loan shared_{thread_arena(false)};
  Loan per_worker_{thread_arena(true)};
};

}  // namespace tilewright
