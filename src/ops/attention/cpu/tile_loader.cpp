#include "ops/attention/cpu/tile_loader.h"

#include <algorithm>
#include <cstring>

#include "ops/kv_cache/cpu/page_layout.h"

namespace tilewright::cpu {
namespace {

using RowTable = std::array<const std::byte*, kKeyTile>;

int64_t tile_bytes(DType dtype, int64_t width) {
  return kKeyTile * round_up(width, kPanelWidth) * size_of(dtype);
}

int64_t pointer_bytes(int64_t value_width) {
  return round_up(2 * ceil_div(value_width, kPanelWidth) * sizeof(void*), kCacheLine);
}

bool rows_touch(const PagedCache& cache) {
  return cache.row_stride == cache.width * size_of(cache.dtype());
}

// rows[key - origin] = the row of each of `keys`.
void list_rows(RowTable& rows, const CacheHead& head, int64_t origin, Range keys) {
  const int64_t stride = head.cache().row_stride;
  head.for_each_run(keys, [&](const CacheHead::Run& run) {
    for (int64_t i = 0; i < run.keys.size(); ++i) {
      rows[run.keys.begin + i - origin] = run.page + (run.offset + i) * stride;
    }
  });
}

// Rows that lie apart escape both the hardware's prefetcher and `Lookahead`.
void prefetch_row(const PagedCache& cache, const RowTable& rows, int64_t index) {
  if (index >= kKeyTile || rows[index] == nullptr) return;
  for (int64_t offset = 0; offset < cache.width * size_of(cache.dtype()); offset += kCacheLine) {
    __builtin_prefetch(rows[index] + offset, 0, 2);
  }
}

/// Hands out the memory of some keys, piece by piece, for products to prefetch.
class Lookahead {
 public:
  Lookahead(const CacheHead& head, Range keys) : head_(head) {
    const PagedCache& cache = head.cache();
    if (keys.empty() || !rows_touch(cache)) return;
    // Panels spread a key over its page, so start and end with whole pages where they are small.
    rest_ = cache.page_size <= kKeyTile ? keys.rounded_out(cache.page_size) : keys;
  }

  /// The next `bytes`, or `otherwise` when none are left.
  const std::byte* take(int64_t bytes, const std::byte* otherwise) {
    if (next_ >= end_) {
      if (rest_.empty()) return otherwise;
      const CacheHead::Run run = head_.first_run(rest_);
      next_ = run.page + run.offset * head_.cache().row_stride;
      end_ = next_ + run.keys.size() * head_.cache().row_stride;
      rest_.begin = run.keys.end;
    }
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  const CacheHead& head_;
  Range rest_;
  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
};

}  // namespace

int64_t TileLoader::scratch_bytes(const PagedAttentionParams& params,
                                  const Multiplier& multiplier) {
  const auto both = [&](DType dtype) {
    return tile_bytes(dtype, params.keys.width) + tile_bytes(dtype, params.values.width);
  };
  return pointer_bytes(params.values.width) + both(multiplier.right) +
         (multiplier.decoded != nullptr ? both(multiplier.decoded->right) : 0);
}

TileLoader::TileLoader(const PagedAttentionParams& params, const AttentionTask& task,
                       const Multiplier& multiplier, bool shared, std::byte* scratch)
    : key_head_(params.keys, params.page_table, task),
      value_head_(params.values, params.page_table, task),
      stored_(multiplier),
      active_(shared && multiplier.decoded != nullptr ? *multiplier.decoded : multiplier),
      shared_(shared),
      key_depth_(round_up(params.keys.width, line_depth(multiplier.right))),
      value_panel_count_(ceil_div(params.values.width, kPanelWidth)),
      value_pointers_(reinterpret_cast<const std::byte**>(scratch)),
      key_scratch_(scratch + pointer_bytes(params.values.width)),
      value_scratch_(key_scratch_ + tile_bytes(multiplier.right, params.keys.width)),
      decoded_scratch_(value_scratch_ + tile_bytes(multiplier.right, params.values.width)) {}

void TileLoader::load(Range keys, Range next_keys) {
  keys_ = keys;
  columns_ = keys.rounded_out(kColumnStep);
  next_keys_ = next_keys;
  load_keys();
  load_values();
  if (&active_ != &stored_) decode_tile();
}

void TileLoader::load_keys() {
  const PagedCache& cache = key_head_.cache();
  const Range wanted = keys_.rounded_out(kPanelWidth);
  const auto panel_of = [&](int64_t key) -> const std::byte*& {
    return key_panels_[(key - columns_.begin) / kPanelWidth];
  };
  if (has_key_panels(cache)) {
    key_head_.for_each_run(wanted, [&](const CacheHead::Run& run) {
      for (int64_t i = 0; i < run.keys.size(); i += kPanelWidth) {
        panel_of(run.keys.begin + i) = run.page + (run.offset + i) * cache.row_stride;
      }
    });
  } else {
    RowTable rows{};
    list_rows(rows, key_head_, columns_.begin, keys_);
    std::byte* panel = key_scratch_;
    for (int64_t key = wanted.begin; key < wanted.end; key += kPanelWidth) {
      ChannelRows channels;
      for (int64_t i = 0; i < kPanelWidth; ++i) {
        channels[i] = rows[std::clamp(key + i, keys_.begin, keys_.end - 1) - columns_.begin];
        if (!rows_touch(cache)) prefetch_row(cache, rows, key + i + kPanelWidth - columns_.begin);
      }
      pack_channels(cache.dtype(), panel, channels, cache.width);
      panel_of(key) = panel;
      panel += panel_bytes(cache.dtype(), key_depth_);
    }
  }
}

void TileLoader::load_values() {
  const PagedCache& cache = value_head_.cache();
  const int64_t step = std::max<int64_t>(stored_.tile_depth, 2);
  const Range whole_steps = {round_up(keys_.begin, step), round_down(keys_.end, step)};
  const Range wanted = keys_.rounded_out(step);
  segment_count_ = 0;
  if (shared_) return gather_values(wanted);

  if (!has_value_panels(cache) || cache.page_size % step != 0 || whole_steps.empty()) {
    // Short segments let each product prefetch within a page of keys.
    for (int64_t key = columns_.begin; key < columns_.end; key += kColumnStep) {
      gather_values(wanted.within({key, key + kColumnStep}));
    }
    return;
  }
  gather_values({wanted.begin, whole_steps.begin});
  value_head_.for_each_run(whole_steps, [&](const CacheHead::Run& run) {
    segments_[segment_count_++] = {run.keys, value_panels(cache, run.page, run.offset)};
  });
  gather_values({whole_steps.end, wanted.end});
}

// A weight of zero would not cancel a NaN, so columns outside the tile's keys become zero.
void TileLoader::gather_values(Range columns) {
  if (columns.empty()) return;
  const PagedCache& cache = value_head_.cache();
  const int64_t offset =
      value_panel_count_ * panel_bytes(cache.dtype(), columns.begin - columns_.begin);
  const PanelRun target = {.first = value_scratch_ + offset,
                           .stride = panel_bytes(cache.dtype(), columns.size()),
                           .channels = cache.width};
  const Range keys = columns.within(keys_);
  const Range pairs = keys.rounded_out(2);
  if (keys.size() < columns.size()) {
    const int64_t before = panel_bytes(cache.dtype(), pairs.begin - columns.begin);
    const int64_t after = panel_bytes(cache.dtype(), pairs.end - columns.begin);
    for (int64_t panel = 0; panel < value_panel_count_; ++panel) {
      std::memset(target.first + panel * target.stride, 0, before);
      std::memset(target.first + panel * target.stride + after, 0, target.stride - after);
    }
  }
  if (has_value_panels(cache)) {
    copy_value_panels(target, columns.begin, pairs);
  } else {
    copy_value_rows(target, columns.begin, keys);
  }
  const std::array<const std::byte*, 1> zeros = {nullptr};
  if (pairs.begin < keys.begin)
    put_steps(cache.dtype(), target, pairs.begin - columns.begin, zeros);
  if (keys.end < pairs.end) put_steps(cache.dtype(), target, keys.end - columns.begin, zeros);
  segments_[segment_count_++] = {columns, target};
}

void TileLoader::copy_value_panels(const PanelRun& target, int64_t origin, Range keys) const {
  const PagedCache& cache = value_head_.cache();
  value_head_.for_each_run(keys, [&](const CacheHead::Run& run) {
    const PanelRun source = value_panels(cache, run.page, run.offset);
    std::byte* first = target.first + panel_bytes(cache.dtype(), run.keys.begin - origin);
    for (int64_t panel = 0; panel < value_panel_count_; ++panel) {
      std::memcpy(first + panel * target.stride, source.first + panel * source.stride,
                  panel_bytes(cache.dtype(), run.keys.size()));
    }
  });
}

void TileLoader::copy_value_rows(const PanelRun& target, int64_t origin, Range keys) const {
  const PagedCache& cache = value_head_.cache();
  const bool scattered = !rows_touch(cache);
  RowTable rows{};
  list_rows(rows, value_head_, origin,
            scattered ? keys_.within({keys.begin, keys.end + kPanelWidth}) : keys);
  for (int64_t key = round_down(keys.begin, kPanelWidth); key < keys.end; key += kPanelWidth) {
    const Range part = keys.within({key, key + kPanelWidth});
    const int64_t step = part.begin - origin;
    for (int64_t i = 0; scattered && i < part.size(); ++i) {
      prefetch_row(cache, rows, step + i + kPanelWidth);
    }
    put_steps(cache.dtype(), target, step, std::span(rows).subspan(step, part.size()));
  }
}

void TileLoader::decode_tile() {
  std::byte* target = decoded_scratch_;
  const Range wanted = keys_.rounded_out(kPanelWidth);
  for (int64_t key = wanted.begin; key < wanted.end; key += kPanelWidth) {
    const std::byte*& panel = key_panels_[(key - columns_.begin) / kPanelWidth];
    stored_.decode(target, panel, key_depth_);
    panel = target;
    target += panel_bytes(active_.right, key_depth_);
  }
  auto& [keys, panels] = segments_.front();
  const int64_t stride = panel_bytes(active_.right, keys.size());
  for (int64_t panel = 0; panel < value_panel_count_; ++panel) {
    stored_.decode(target + panel * stride, panels.first + panel * panels.stride, keys.size());
  }
  panels.first = target;
  panels.stride = stride;
}

void TileLoader::multiply_keys(const Strip& strip, Range columns) const {
  const Range wanted = columns.within(keys_.rounded_out(kPanelWidth));
  const std::byte* const* panels = &key_panels_[(wanted.begin - columns_.begin) / kPanelWidth];
  const int64_t count = wanted.size() / kPanelWidth;
  std::array<const std::byte*, kKeyTile / kPanelWidth> upcoming;
  Lookahead values(value_head_, shared_ ? Range{} : keys_);
  for (int64_t i = 0; i < count; ++i) {
    upcoming[i] = values.take(panel_bytes(active_.right, key_depth_), panels[i]);
  }
  active_.multiply({.left = strip.left,
                    .left_stride = strip.left_stride,
                    .rows = strip.rows,
                    .panels = panels,
                    .upcoming = upcoming.data(),
                    .panel_count = count,
                    .depth = key_depth_,
                    .sums = strip.sums + (wanted.begin - columns.begin),
                    .sums_stride = strip.sums_stride,
                    .accumulate = false});
}

void TileLoader::multiply_values(const Strip& strip, Range columns) const {
  const std::byte** panels = value_pointers_;
  const std::byte** upcoming = panels + value_panel_count_;
  Lookahead next_keys(key_head_, shared_ ? Range{} : next_keys_);
  for (const Segment& segment : std::span(segments_).first(segment_count_)) {
    const Range keys = segment.keys.within(columns);
    if (keys.empty()) continue;
    const std::byte* first =
        segment.panels.first + panel_bytes(active_.right, keys.begin - segment.keys.begin);
    const int64_t bytes = panel_bytes(active_.right, keys.size());
    for (int64_t panel = 0; panel < value_panel_count_; ++panel) {
      panels[panel] = first + panel * segment.panels.stride;
      upcoming[panel] = next_keys.take(bytes, panels[panel]);
    }
    active_.multiply({.left = strip.left + (keys.begin - columns.begin) * size_of(active_.left),
                      .left_stride = strip.left_stride,
                      .rows = strip.rows,
                      .panels = panels,
                      .upcoming = upcoming,
                      .panel_count = value_panel_count_,
                      .depth = keys.size(),
                      .sums = strip.sums,
                      .sums_stride = strip.sums_stride,
                      .accumulate = true});
  }
}

}  // namespace tilewright::cpu
