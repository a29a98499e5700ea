// One head of one request in one cache: where its keys lie.
#pragma once

#include "ops/attention/cpu/plan.h"

namespace tilewright::cpu {

class CacheHead {
 public:
  CacheHead(const PagedCache& cache, const Integers& pages, int64_t head)
      : cache_(cache), pages_(pages), head_(head) {}

  [[nodiscard]] const PagedCache& cache() const { return cache_; }
  [[nodiscard]] int64_t row_bytes() const { return cache_.row_bytes; }
  [[nodiscard]] bool rows_touch() const { return cache_.row_stride == row_bytes(); }

  /// Consecutive keys in one page.
  struct Run {
    Range keys;
    int64_t offset;   ///< Of the first key, in its page.
    std::byte* page;  ///< This head's part of the page.
  };

  /// The run that starts `keys`.
  [[nodiscard]] Run first_run(Range keys) const {
    const int64_t offset = keys.begin % cache_.page_size;
    return {.keys = keys.within({0, keys.begin - offset + cache_.page_size}),
            .offset = offset,
            .page = cache_.row(pages_[keys.begin / cache_.page_size], head_, 0)};
  }

  template <class Visit>
  void for_each_run(Range keys, const Visit& visit) const {
    while (!keys.empty()) {
      const Run run = first_run(keys);
      visit(run);
      keys.begin = run.keys.end;
    }
  }

  /// Writes the row of each of `keys`.
  void list_rows(const std::byte** rows, Range keys) const {
    for_each_run(keys, [&](const Run& run) {
      for (int64_t i = 0; i < run.keys.size(); ++i) {
        *rows++ = run.page + (run.offset + i) * cache_.row_stride;
      }
    });
  }

 private:
  const PagedCache& cache_;
  Integers pages_;
  int64_t head_;
};

}  // namespace tilewright::cpu
