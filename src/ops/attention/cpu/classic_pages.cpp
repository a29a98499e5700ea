#include "ops/attention/cpu/classic_pages.h"

#include <algorithm>
#include <cstring>

#include "cpu/transpose.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kChunkBytes = PagedCache::kClassicChunkBytes;
constexpr int64_t kBlockBytes = kPanelWidth * kChunkBytes;

/// Transposes `count` blocks of 16 consecutive rows. Strides are from one block to the next.
template <int kRowBytes>
void transpose_blocks(DType dtype, std::byte* target, int64_t target_stride,
                      const std::byte* source, int64_t source_stride, int64_t count) {
  visit_group(dtype, [=]<class Group>() {
    for (int64_t block = 0; block < count; ++block) {
      transpose_block<Group, kRowBytes>(target + block * target_stride,
                                        source + block * source_stride);
    }
  });
}

// Whole pages, for each panel that has all of its channels. Returns how many channels that is.
int64_t transpose_pages(const PanelRun& panels, int64_t origin, const CacheHead& head, Range keys) {
  const PagedCache& cache = head.cache();
  const int64_t row_bytes = cache.page_size * size_of(cache.dtype());
  if (kClassicValueStep % cache.page_size != 0 || row_bytes < 16 || row_bytes > 64) return 0;
  const auto transpose = std::array{&transpose_blocks<16>, &transpose_blocks<32>,
                                    &transpose_blocks<64>}[row_bytes / 32];
  const int64_t count = cache.width / kPanelWidth;
  head.for_each_run(keys, [&](const CacheHead::Run& run) {
    const int64_t step = run.keys.begin - run.offset - origin;
    transpose(cache.dtype(), panels.first + panel_bytes(cache.dtype(), step), panels.stride,
              run.page, kPanelWidth * row_bytes, count);
  });
  return count * kPanelWidth;
}

// One panel's `channels`, for pages of any size. `keys` lie in one step.
void pack_value_step(std::byte* target, const CacheHead& head, Range channels, Range keys) {
  const PagedCache& cache = head.cache();
  const int64_t bytes = size_of(cache.dtype());
  const auto row_of = [&](const CacheHead::Run& run, int64_t i) {
    return run.page +
           (std::min(channels.begin + i, channels.end - 1) * cache.page_size + run.offset) * bytes;
  };
  ChannelRows rows;
  if (cache.page_size % kClassicValueStep == 0) {
    const CacheHead::Run run = head.first_run(keys.rounded_out(kClassicValueStep));
    for (int64_t i = 0; i < kPanelWidth; ++i) rows[i] = row_of(run, i);
    return pack_channels(cache.dtype(), target, rows, kClassicValueStep);
  }
  std::byte joined[kPanelWidth][kClassicValueStep * sizeof(float)] = {};
  head.for_each_run(keys, [&](const CacheHead::Run& run) {
    for (int64_t i = 0; i < kPanelWidth; ++i) {
      std::memcpy(joined[i] + run.keys.begin % kClassicValueStep * bytes, row_of(run, i),
                  run.keys.size() * bytes);
    }
  });
  std::ranges::copy(joined, rows.begin());
  pack_channels(cache.dtype(), target, rows, kClassicValueStep);
}

}  // namespace

void pack_classic_keys(std::byte* panel, const CacheHead& head, Range keys) {
  const PagedCache& cache = head.cache();
  const int64_t chunks = cache.width / cache.chunk;
  const int64_t stride = cache.page_size * kChunkBytes;
  if (cache.page_size % kPanelWidth == 0) {
    const CacheHead::Run run = head.first_run(keys.rounded_out(kPanelWidth));
    return transpose_blocks<kChunkBytes>(cache.dtype(), panel, kBlockBytes,
                                         run.page + run.offset * kChunkBytes, stride, chunks);
  }
  head.for_each_run(keys, [&](const CacheHead::Run& run) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::byte* const target =
          panel + chunk * kBlockBytes + run.keys.begin % kPanelWidth * kChunkBytes;
      const std::byte* const source = run.page + chunk * stride + run.offset * kChunkBytes;
      constexpr int64_t kHalf = kBlockBytes / 2;
      const int64_t bytes = run.keys.size() * kChunkBytes;
      // Pages of 8 are common, and a copy of a known size is inlined.
      bytes == kHalf ? std::memcpy(target, source, kHalf) : std::memcpy(target, source, bytes);
    }
  });
  transpose_blocks<kChunkBytes>(cache.dtype(), panel, kBlockBytes, panel, kBlockBytes, chunks);
}

void pack_classic_values(const PanelRun& panels, int64_t origin, const CacheHead& head,
                         Range keys) {
  const DType dtype = head.cache().dtype();
  const int64_t done = transpose_pages(panels, origin, head, keys);
  for (int64_t key = round_down(keys.begin, kClassicValueStep); key < keys.end;
       key += kClassicValueStep) {
    for (int64_t channel = done; channel < panels.channels; channel += kPanelWidth) {
      pack_value_step(
          panels.first + channel / kPanelWidth * panels.stride + panel_bytes(dtype, key - origin),
          head, {channel, panels.channels}, keys.within({key, key + kClassicValueStep}));
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
