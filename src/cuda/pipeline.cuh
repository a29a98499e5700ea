// Barriers in shared memory, and the ring of buffers that producers and consumers share by them.
#pragma once

#include "cuda/cluster.cuh"

namespace tilewright::cuda {

TILEWRIGHT_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// What lies at a `shared_address`.
template <class T>
TILEWRIGHT_DEVICE T& shared_at(unsigned address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// The same address. The compiler keeps it in a register, where it would otherwise work it out at
/// each use from a slow special register.
TILEWRIGHT_DEVICE int kept_address(const void* pointer) {
  return from_lane(static_cast<int>(shared_address(pointer)), 0);
}

/// True in one lane of the warp, in a way that lets the compiler use uniform registers.
TILEWRIGHT_DEVICE bool elect_lane() {
  unsigned elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Shows this thread's writes to shared memory to the copy engine and the tensor cores.
TILEWRIGHT_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Waits at the block's barrier number `id`, 1 to 15, until `kThreads` have come to it.
template <int kThreads>
TILEWRIGHT_DEVICE void sync_at(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

/// The same, and returns whether `condition` holds in any of them.
template <int kThreads>
TILEWRIGHT_DEVICE bool any_at(int id, bool condition) {
  unsigned any = condition ? 1 : 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(id), "n"(kThreads)
      : "memory");
  return any != 0;
}

/// Counts towards that barrier without waiting.
template <int kThreads>
TILEWRIGHT_DEVICE void arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

/// An mbarrier. A phase ends when enough warps have arrived, and the bytes they announced have too.
class Barrier {
 public:
  TILEWRIGHT_DEVICE void initialize(int warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(warps) : "memory");
  }

  /// By a whole warp.
  TILEWRIGHT_DEVICE void arrive() {
    __syncwarp();
    if (elect_lane()) arrive_alone();
  }

  /// By one lane, which counts as a warp.
  TILEWRIGHT_DEVICE void arrive_alone() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Announces `bytes` from the copy engine. It is not an arrival.
  TILEWRIGHT_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// By one lane, at a barrier of any block of the cluster. `address` is from `address_in`.
  TILEWRIGHT_DEVICE static void arrive_in_cluster(unsigned address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned address_in(int block) const {
    unsigned remote = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address()), "r"(block));
    return remote;
  }

  /// By one lane, which asks the copy engine for `bytes`.
  TILEWRIGHT_DEVICE void arrive_for(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Holds the phase open until this thread's `copy_vector`s are done. It is not an arrival.
  TILEWRIGHT_DEVICE void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Waits for the end of `phase`. Phase -1 has ended from the start.
  TILEWRIGHT_DEVICE void wait(unsigned phase) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

/// Item n of a sequence passes through slot n % kSlots.
template <int kSlots>
class Ring {
 public:
  TILEWRIGHT_DEVICE void initialize(int producer_warps, int consumer_warps) {
    for (Barrier& barrier : filled_) barrier.initialize(producer_warps);
    for (Barrier& barrier : emptied_) barrier.initialize(consumer_warps);
  }

  TILEWRIGHT_DEVICE void wait_for_room(unsigned item) const {
    emptied_[item % kSlots].wait(item / kSlots - 1);
  }
  /// Where producers arrive when they have done their part.
  TILEWRIGHT_DEVICE Barrier& filled(unsigned item) { return filled_[item % kSlots]; }

  TILEWRIGHT_DEVICE void wait_for(unsigned item) const {
    filled_[item % kSlots].wait(item / kSlots);
  }
  TILEWRIGHT_DEVICE void release(unsigned item) { emptied_[item % kSlots].arrive(); }

 private:
  Barrier filled_[kSlots];
  Barrier emptied_[kSlots];
};

/// A place in a ring whose length is known only at run time.
struct Cursor {
  unsigned slot = 0;
  unsigned lap = 0;

  TILEWRIGHT_DEVICE void advance(unsigned slots) {
    const bool wraps = slot + 1 == slots;
    slot = wraps ? 0 : slot + 1;
    lap += wraps ? 1 : 0;
  }
};

/// The barriers of such a ring, of up to `kSlots`.
template <int kSlots>
struct CursorRing {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  /// By a whole warp.
  TILEWRIGHT_DEVICE void initialize(int producer_warps, int consumer_warps) {
    if (lane_index() >= kSlots) return;
    filled[lane_index()].initialize(producer_warps);
    emptied[lane_index()].initialize(consumer_warps);
  }

  TILEWRIGHT_DEVICE void wait_for_room(Cursor at) const { emptied[at.slot].wait(at.lap - 1); }
  TILEWRIGHT_DEVICE void wait_for(Cursor at) const { filled[at.slot].wait(at.lap); }
};

}  // namespace tilewright::cuda
