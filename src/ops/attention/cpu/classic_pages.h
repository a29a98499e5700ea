// Turns vLLM's classic pages into panels. Both hold small blocks that are a panel's transpose: 16
// keys by 16 bytes of channels, and 16 channels by the keys of a page.
#pragma once

#include "cpu/panel.h"
#include "ops/attention/cpu/cache_head.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Values are gathered in multiples of this many keys.
inline constexpr int64_t kClassicValueStep = 32;

/// Fills the panel that `keys` lie in. Its other keys may be anything.
void pack_classic_keys(std::byte* panel, const CacheHead& head, Range keys);

/// Writes `keys` to panels whose first step is the key `origin`. The rest of the steps that they
/// are rounded out to may be anything.
void pack_classic_values(const PanelRun& panels, int64_t origin, const CacheHead& head, Range keys);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
