// Moves row-major data into panels, and back.
#pragma once

#include <array>
#include <span>

#include "cpu/panel.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

using ChannelRows = std::array<const std::byte*, kPanelWidth>;

/// Fills a panel from 16 rows of `depth` elements, one per channel. Zeros complete the last line.
/// Unless `ahead` is 0, it prefetches what lies that many bytes after each that it reads.
void pack_channels(DType dtype, std::byte* panel, const ChannelRows& rows, int64_t depth,
                   int64_t ahead = 0);

/// The same for consecutive rows, but only if they have 16 or 32 bytes, as those of most LoRA
/// adapters do. Returns whether they have.
bool pack_short_rows(DType dtype, std::byte* panel, const std::byte* rows, int64_t depth,
                     int64_t ahead);

/// Writes, or reads, the `depth` elements of one channel.
void put_channel(DType dtype, std::byte* panel, int64_t channel, const std::byte* row,
                 int64_t depth);
void get_channel(DType dtype, std::byte* row, const std::byte* panel, int64_t channel,
                 int64_t depth);

/// Writes depth steps from `first_step` on, each from a row with an element for every channel.
/// Channels that complete the last panel become zero.
void put_steps(DType dtype, const PanelRun& panels, int64_t first_step,
               std::span<const std::byte* const> rows);

/// Sets every channel to zero at `steps`.
void clear_steps(DType dtype, const PanelRun& panels, Range steps);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
