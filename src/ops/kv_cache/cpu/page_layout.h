// What `Layout::kPacked` means for a page on the CPU: panels that a multiplier reads in place.
//
// A key page is a panel for each 16 keys, with the head's channels as its depth. A value page is a
// panel for each 16 channels, with the page's keys as its depth. A page that would not divide into
// whole panels stays row-major.
#pragma once

#include "cpu/panel.h"
#include "ops/kv_cache/params.h"

namespace tilewright::cpu {

inline bool has_key_panels(const PagedCache& cache) {
  return cache.layout == Layout::kPacked && cache.page_size % kPanelWidth == 0 &&
         cache.width % line_depth(cache.dtype()) == 0;
}

inline bool has_value_panels(const PagedCache& cache) {
  return cache.layout == Layout::kPacked && cache.page_size % kPanelWidth == 0 &&
         cache.width % kPanelWidth == 0;
}

/// The panel that holds the key at `offset` in its page.
inline std::byte* key_panel(const PagedCache& cache, int64_t page, int64_t head, int64_t offset) {
  return cache.row(page, head, round_down(offset, kPanelWidth));
}

/// The panels of one head's `page`, from the key at `offset` on.
inline PanelRun value_panels(const PagedCache& cache, std::byte* page, int64_t offset = 0) {
  return {.first = page + panel_bytes(cache.dtype(), offset),
          .stride = panel_bytes(cache.dtype(), cache.page_size),
          .channels = cache.width};
}

}  // namespace tilewright::cpu
