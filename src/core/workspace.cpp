#include "core/workspace.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

namespace tilewright {
namespace {

struct alignas(kCacheLine) Line {
  std::byte bytes[kCacheLine];
};

using Block = std::unique_ptr<Line[]>;

// Left untouched, so that each page lands on the NUMA node of the worker that first writes it.
Block allocate(int64_t bytes) { return std::make_unique_for_overwrite<Line[]>(bytes / kCacheLine); }

// A core's prefetchers read well past its own arrays, and would pull away the lines that the next
// worker is writing. That made attention up to 1.5x slower between cores that share no cache.
constexpr int64_t kLaneGap = 64 << 10;

}  // namespace

struct Workspace::Arena {
  struct Size {
    int lanes = 0;
    int64_t bytes = 0;  // Of each lane.

    [[nodiscard]] int64_t stride() const { return bytes + kLaneGap; }
    [[nodiscard]] int64_t total() const { return lanes * stride() - kLaneGap; }
    [[nodiscard]] bool holds(Size other) const {
      return other.lanes <= lanes && other.bytes <= bytes;
    }
  };

  Block block;
  Size capacity;
  Size peak;
  std::vector<Block> overflow;  // What the current call needed beyond `block`.
};

Workspace::Arena& Workspace::thread_arena(bool per_worker) {
  thread_local std::array<Arena, 2> arenas;
  return arenas[per_worker ? 1 : 0];
}

Workspace::Loan::Loan(Arena& arena) : arena_(arena) {
  if (arena_.capacity.holds(arena_.peak)) return;
  const Arena::Size wanted = std::exchange(arena_.peak, {});
  arena_.block.reset();
  arena_.capacity = {};
  arena_.block = allocate(wanted.total());
  arena_.capacity = arena_.peak = wanted;
}

Workspace::Loan::~Loan() { arena_.overflow.clear(); }

std::pair<std::byte*, int64_t> Workspace::Loan::take(int lanes, int64_t bytes) {
  const Arena::Size own = {lanes, round_up(bytes, kCacheLine)};
  const Arena::Size needed = {lanes, used_ + own.bytes};
  const bool fits = arena_.capacity.holds(needed);
  Line* const first = fits ? arena_.block.get() + used_ / kCacheLine
                           : arena_.overflow.emplace_back(allocate(own.total())).get();
  used_ = needed.bytes;
  arena_.peak = {std::max(arena_.peak.lanes, lanes), std::max(arena_.peak.bytes, used_)};
  return {reinterpret_cast<std::byte*>(first), (fits ? arena_.capacity : own).stride()};
}

}  // namespace tilewright
