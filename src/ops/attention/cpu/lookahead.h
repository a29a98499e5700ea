// Decoding waits for memory, and pages are too short for the hardware's prefetcher. So a cursor
// runs a little ahead of the reader, and each step of the work prefetches its share.
#pragma once

#include <array>

#include "ops/attention/cpu/cache_head.h"

namespace tilewright::cpu {

class Lookahead {
 public:
  struct Part {
    const CacheHead* head;
    Range keys;
  };

  /// Walks nothing.
  Lookahead() = default;

  /// Walks the memory of `parts` in turn.
  explicit Lookahead(const std::array<Part, 3>& parts) : parts_(parts), part_(0) {}

  /// Hands the next `bytes` to a product to prefetch. Gives `otherwise` if they are not adjacent.
  const std::byte* take(int64_t bytes, const std::byte* otherwise) {
    if (!refill() || !parts_[part_].head->rows_touch()) return otherwise;
    next_ += bytes;
    return next_ - bytes;
  }

  void skip(int64_t bytes) {
    advance(bytes, [](const std::byte* /*begin*/, const std::byte* /*end*/) {});
  }

  void prefetch(int64_t bytes) {
    advance(bytes, [](const std::byte* begin, const std::byte* end) {
      for (; begin < end; begin += kCacheLine) __builtin_prefetch(begin, 0, 2);
    });
  }

 private:
  template <class Visit>
  void advance(int64_t bytes, const Visit& visit) {
    while (bytes > 0 && refill()) {
      const int64_t step = std::min(bytes, end_ - next_);
      visit(next_, next_ + step);
      next_ += step;
      bytes -= step;
    }
  }

  // Moves on to the next stretch of adjacent bytes, if this one is used up.
  bool refill() {
    if (next_ < end_) return true;
    while (part_ < parts_.size() && rows_left_ == 0) {
      auto& [head, keys] = parts_[part_];
      if (keys.empty()) {
        ++part_;
        continue;
      }
      const CacheHead::Run run = head->first_run(keys);
      keys.begin = run.keys.end;
      row_ = run.page + run.offset * head->cache().row_stride;
      rows_left_ = run.keys.size();
    }
    if (rows_left_ == 0) return false;
    const CacheHead& head = *parts_[part_].head;
    const int64_t rows = head.rows_touch() ? rows_left_ : 1;
    next_ = row_;
    end_ = row_ + rows * head.row_bytes();
    row_ += rows * head.cache().row_stride;
    rows_left_ -= rows;
    return true;
  }

  std::array<Part, 3> parts_{};
  std::size_t part_ = parts_.size();
  const std::byte* row_ = nullptr;  // The rest of the current run.
  int64_t rows_left_ = 0;
  const std::byte* next_ = nullptr;  // The rest of the current stretch.
  const std::byte* end_ = nullptr;
};

}  // namespace tilewright::cpu
