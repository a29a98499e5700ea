#include "cpu/panel_copy.h"

#include <algorithm>
#include <cstring>

#include "cpu/transpose.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

int64_t panel_count(const PanelRun& panels) { return ceil_div(panels.channels, kPanelWidth); }

// Calls `write(target, widened)` for each vector of the bf16 line that holds `step`. `widened(row)`
// is that vector's channels of a row, each in the low half of its lane.
template <class Write>
TILEWRIGHT_INLINE void for_each_pair_vector(PanelRun panels, int64_t step, const Write& write) {
  std::byte* const first = panels.first + panel_bytes(DType::kBFloat16, round_down(step, 2));
  const auto visit = [&](int64_t channel, auto lanes) {
    write(first + channel / kPanelWidth * panels.stride + channel % kPanelWidth * sizeof(float),
          [&](const std::byte* row) {
            return zero_extend(load_halves(row + channel * sizeof(BFloat16), lanes));
          });
  };
  vectorize<kLanes>(panels.channels, visit);
  const int64_t written = round_up(panels.channels, kLanes);
  if (written % kPanelWidth != 0) visit(written, Tail{0});
}

// Writes `value(widened)` to one step of a pair, and leaves the other as it is.
template <class Value>
void put_half_pair(const PanelRun& panels, int64_t step, const Value& value) {
  const int shift = step % 2 == 0 ? 0 : 16;
  for_each_pair_vector(panels, step, [&](std::byte* target, const auto& widened) {
    const I32 other = load_words(target, Full{}) & ~(0xFFFF << shift);
    store_words(target, other | value(widened) << shift, Full{});
  });
}

// For channels that are whole lines of each row, and steps that are whole pairs.
void zip_lines(PanelRun panels, int64_t step, std::span<const std::byte* const> rows) {
  using V = Vector<std::uint16_t, sizeof(I32)>;
  std::byte* line = panels.first + panel_bytes(DType::kBFloat16, step);
  const int64_t bytes = panels.channels * sizeof(BFloat16);
  for (std::size_t i = 0; i < rows.size(); i += 2, line += kCacheLine) {
    const std::byte* const even_row = rows[i];
    const std::byte* const odd_row = rows[i + 1];
    std::byte* target = line;
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine, target += 2 * panels.stride) {
      const V::Type even = V::load(even_row + byte);
      const V::Type odd = V::load(odd_row + byte);
      V::store(target, V::zip<0>(even, odd));
      V::store(target + panels.stride, V::zip<1>(even, odd));
    }
  }
}

[[gnu::flatten]] void put_pairs(const PanelRun& panels, int64_t step,
                                std::span<const std::byte* const> rows) {
  if (kShufflesLines<BFloat16> && panels.channels % kPairLanes == 0 && step % 2 == 0 &&
      rows.size() % 2 == 0) {
    return zip_lines(panels, step, rows);
  }
  const auto put_single = [&] {
    put_half_pair(panels, step++,
                  [row = rows.front()](const auto& widened) { return widened(row); });
    rows = rows.subspan(1);
  };
  if (step % 2 != 0 && !rows.empty()) put_single();
  for (; rows.size() >= 2; step += 2, rows = rows.subspan(2)) {
    for_each_pair_vector(panels, step,
                         [even = rows[0], odd = rows[1]](std::byte* target, const auto& widened) {
                           store_words(target, widened(even) | widened(odd) << 16, Full{});
                         });
  }
  if (!rows.empty()) put_single();
}

template <int64_t kElementBytes>
void put_singles(PanelRun panels, int64_t step, std::span<const std::byte* const> rows) {
  constexpr int64_t kBytes = kPanelWidth * kElementBytes;
  const int64_t whole = panels.channels / kPanelWidth;
  const int64_t rest = panels.channels % kPanelWidth * kElementBytes;
  for (const std::byte* row : rows) {
    std::byte* target = panels.first + step++ * kBytes;
    for (int64_t panel = 0; panel < whole; ++panel, target += panels.stride, row += kBytes) {
      std::memcpy(target, row, kBytes);
    }
    if (rest > 0) std::fill(std::copy_n(row, rest, target), target + kBytes, std::byte{});
  }
}

}  // namespace

void pack_channels(DType dtype, std::byte* panel, const ChannelRows& rows, int64_t depth,
                   int64_t ahead) {
  const int64_t bytes = depth * size_of(dtype);
  const auto prefetch_slice = [ahead](const ChannelRows& sources, int64_t offset)
                                  __attribute__((always_inline)) {
                                    if (ahead == 0) return;
                                    TILEWRIGHT_UNROLL
                                    for (const std::byte* row : sources)
                                      prefetch(row + offset + ahead);
                                  };
  visit_group(dtype, [&]<class Group>() {
    const int64_t whole = round_down(bytes, kCacheLine);
    const ChannelRows sources = rows;  // A local copy cannot alias the stores.
    for (int64_t offset = 0; offset < whole; offset += kCacheLine) {
      prefetch_slice(sources, offset);
      transpose_slice<Group>(panel + offset * kPanelWidth, sources, offset);
    }
    if (whole == bytes) return;
    prefetch_slice(rows, whole);
    std::byte padded[kPanelWidth][kCacheLine] = {};
    std::byte slice[kPanelWidth * kCacheLine];
    ChannelRows padded_rows;
    for (int channel = 0; channel < kPanelWidth; ++channel) {
      std::memcpy(padded[channel], rows[channel] + whole, bytes - whole);
      padded_rows[channel] = padded[channel];
    }
    transpose_slice<Group>(slice, padded_rows, 0);
    std::memcpy(panel + whole * kPanelWidth, slice,
                round_up((bytes - whole) * kPanelWidth, kCacheLine));
  });
}

bool pack_short_rows(DType dtype, std::byte* panel, const std::byte* rows, int64_t depth,
                     int64_t ahead) {
  const int64_t bytes = depth * size_of(dtype);
  if (bytes != 16 && bytes != 32) return false;
  for (int64_t byte = 0; byte < bytes * kPanelWidth; byte += kCacheLine)
    prefetch(rows + ahead + byte);
  visit_group(dtype, [=]<class Group>() {
    bytes == 16 ? transpose_block<Group, 16>(panel, rows) : transpose_block<Group, 32>(panel, rows);
  });
  return true;
}

void put_channel(DType dtype, std::byte* panel, int64_t channel, const std::byte* row,
                 int64_t depth) {
  visit_group(dtype, [=]<class Group>() {
    for (int64_t offset = 0; offset < depth * size_of(dtype); offset += sizeof(Group)) {
      std::memcpy(panel + offset * kPanelWidth + channel * sizeof(Group), row + offset,
                  sizeof(Group));
    }
  });
}

void get_channel(DType dtype, std::byte* row, const std::byte* panel, int64_t channel,
                 int64_t depth) {
  visit_group(dtype, [=]<class Group>() {
    for (int64_t offset = 0; offset < depth * size_of(dtype); offset += sizeof(Group)) {
      std::memcpy(row + offset, panel + offset * kPanelWidth + channel * sizeof(Group),
                  sizeof(Group));
    }
  });
}

void put_steps(DType dtype, const PanelRun& panels, int64_t first_step,
               std::span<const std::byte* const> rows) {
  if (dtype == DType::kBFloat16) return put_pairs(panels, first_step, rows);
  visit_group(dtype,
              [&]<class Element>() { put_singles<sizeof(Element)>(panels, first_step, rows); });
}

void clear_steps(DType dtype, const PanelRun& panels, Range steps) {
  if (dtype == DType::kBFloat16) {
    const auto zero = [](const auto& /*widened*/) { return I32{}; };
    if (!steps.empty() && steps.begin % 2 != 0) put_half_pair(panels, steps.begin++, zero);
    if (!steps.empty() && steps.end % 2 != 0) put_half_pair(panels, --steps.end, zero);
  }
  for (int64_t panel = 0; !steps.empty() && panel < panel_count(panels); ++panel) {
    std::fill_n(panels.first + panel * panels.stride + panel_bytes(dtype, steps.begin),
                panel_bytes(dtype, steps.size()), std::byte{});
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
