#include "core/workspace.h"

#include <algorithm>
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

}  // namespace

struct Workspace::Arena {
  Block block;
  int64_t capacity = 0;
  int64_t peak = 0;
  std::vector<Block> overflow;  // What the current call needed beyond `block`.
};

Workspace::Arena& Workspace::thread_arena() {
  thread_local Arena arena;
  return arena;
}

Workspace::Workspace() : arena_(thread_arena()) {
  if (arena_.peak <= arena_.capacity) return;
  const int64_t wanted = std::exchange(arena_.peak, 0);
  arena_.block.reset();
  arena_.capacity = 0;
  arena_.block = allocate(wanted);
  arena_.capacity = wanted;
}

Workspace::~Workspace() {
  arena_.peak = std::max(arena_.peak, used_);
  arena_.overflow.clear();
}

std::byte* Workspace::take_bytes(int64_t bytes) {
  const int64_t size = round_up(bytes, kCacheLine);
  Line* first = used_ + size <= arena_.capacity
                    ? arena_.block.get() + used_ / kCacheLine
                    : arena_.overflow.emplace_back(allocate(size)).get();
  used_ += size;
  return reinterpret_cast<std::byte*>(first);
}

}  // namespace tilewright
