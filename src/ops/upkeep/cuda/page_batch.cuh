// Many caches' pages for one launch. Addresses, and page numbers that are on the host, travel in
// the kernel's parameters, so nothing is staged or waited for, and a graph can hold the launch.
#pragma once

#include <algorithm>

#include "cuda/divisor.cuh"
#include "cuda/guard.cuh"
#include "ops/upkeep/params.h"

namespace tilewright::cuda {

class PageBatch {
 public:
  static constexpr int64_t kCaches = 160;
  static constexpr int64_t kHostPairs = 512;
  static constexpr int64_t kDevicePairs = 1 << 16;

  struct Pages {
    std::byte* target;
    const std::byte* source;
  };

  /// Calls `launch(batch)` for batches that together cover the call.
  template <class Launch>
  static void for_each(const PageArrays& targets, const PageArrays& sources, const PagePairs& pairs,
                       const Guard& in_cache, const Launch& launch) {
    const int64_t step = pairs.on_host ? kHostPairs : kDevicePairs;
    if (std::max(targets.limit, sources.limit) > std::numeric_limits<unsigned>::max()) {
      throw ValueError("a GPU takes caches of under 2^32 pages");
    }
    const Range all_caches = {0, std::ssize(targets.starts)};
    for (int64_t cache = 0; cache < all_caches.end; cache += kCaches) {
      for (int64_t pair = 0; pair < pairs.targets.count(); pair += step) {
        launch(PageBatch(targets, sources, all_caches.within({cache, cache + kCaches}), pairs,
                         Range{0, pairs.targets.count()}.within({pair, pair + step}), in_cache));
      }
    }
  }

  [[nodiscard]] int64_t count() const { return cache_count_ * pair_count_.value(); }

  /// Calls `function.template operator()<Word>()` with the widest word that suits every page, and
  /// runs of `bytes` in it.
  template <class Function>
  void visit_word(int64_t bytes, const Function& function) const {
    const int64_t bits = address_bits_ | bytes;
    if (bits % sizeof(uint4) == 0) return function.template operator()<uint4>();
    if (bits % sizeof(unsigned) == 0) return function.template operator()<unsigned>();
    function.template operator()<std::uint8_t>();
  }

  /// Null if a page number is wrong.
  [[nodiscard]] TILEWRIGHT_DEVICE Pages pages(unsigned index) const {
    const int cache = index / pair_count_;
    const int pair = index % pair_count_;
    const int64_t source = pairs_.on_host ? listed_[pair].x : pairs_.sources[first_pair_ + pair];
    const int64_t target = pairs_.on_host ? listed_[pair].y : pairs_.targets[first_pair_ + pair];
    if (!in_cache_.holds(Range{0, sources_.limit}.contains(source), source) ||
        !in_cache_.holds(Range{0, targets_.limit}.contains(target), target)) {
      return {};
    }
    return {starts_[cache].target + target * targets_.stride,
            starts_[cache].source + source * sources_.stride};
  }

 private:
  PageBatch(const PageArrays& targets, const PageArrays& sources, Range caches,
            const PagePairs& pairs, Range own, const Guard& in_cache)
      : targets_(targets),
        sources_(sources),
        pairs_(pairs),
        first_pair_(own.begin),
        pair_count_(own.size()),
        cache_count_(caches.size()),
        address_bits_(targets.stride | sources.stride),
        in_cache_(in_cache) {
    for (int64_t i = 0; i < caches.size(); ++i) {
      starts_[i] = {targets.starts[caches.begin + i], sources.starts[caches.begin + i]};
      address_bits_ |= reinterpret_cast<std::intptr_t>(starts_[i].target) |
                       reinterpret_cast<std::intptr_t>(starts_[i].source);
    }
    for (int64_t i = 0; pairs.on_host && i < own.size(); ++i) {
      listed_[i] = {static_cast<unsigned>(pairs.sources[own.begin + i]),
                    static_cast<unsigned>(pairs.targets[own.begin + i])};
    }
  }

  PageArrays targets_;
  PageArrays sources_;
  PagePairs pairs_;
  int64_t first_pair_;
  Divisor pair_count_;
  int64_t cache_count_;
  int64_t address_bits_;
  Guard in_cache_;
  Pages starts_[kCaches] = {};
  uint2 listed_[kHostPairs] = {};
};

}  // namespace tilewright::cuda
