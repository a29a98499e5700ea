#include "ops/attention/cpu/tile_loader.h"

#include <algorithm>
#include <cstring>

#include "cpu/panel_copy.h"
#include "ops/attention/cpu/classic_pages.h"
#include "ops/kv_cache/cpu/page_layout.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

// How far the lookahead runs ahead: the bytes of one pass of a multiplier, which still fit in L1.
constexpr int64_t kLeadBytes = 16384;
constexpr int64_t kGatheredKeys = 64;

using RowTable = std::array<const std::byte*, kKeyTile>;

int64_t tile_bytes(DType dtype, int64_t width) {
  return kKeyTile * round_up(width, kPanelWidth) * size_of(dtype);
}

int64_t pointer_bytes(int64_t value_width) {
  return round_up(2 * ceil_div(value_width, kPanelWidth) * sizeof(void*), kCacheLine);
}

// A gather and its product each prefetch half as much as they read, to keep memory busy throughout.
// Products cannot prefetch rows that lie apart.
int64_t gather_share(const CacheHead& head, int64_t keys) {
  return keys * head.row_bytes() / (head.rows_touch() ? 2 : 1);
}

bool product_prefetches(bool from_panels, int64_t panel) { return from_panels || panel % 2 != 0; }

}  // namespace

int64_t TileLoader::scratch_bytes(const AttentionCall& call, const Multiplier& multiplier) {
  const PagedAttentionParams& params = call.params;
  const auto both = [&](DType dtype) {
    return tile_bytes(dtype, params.keys.width) + tile_bytes(dtype, params.values.width);
  };
  return pointer_bytes(params.values.width) + both(multiplier.right) +
         (multiplier.decoded != nullptr ? both(multiplier.decoded->right) : 0);
}

TileLoader::TileLoader(const AttentionCall& call, const AttentionTask& task,
                       const Multiplier& multiplier, std::byte* scratch)
    : key_head_(call.params.keys, call.params.pages_of(task.request), task.kv_head),
      value_head_(call.params.values, call.params.pages_of(task.request), task.kv_head),
      stored_(multiplier),
      shared_(task.rows() > strip_rows(multiplier)),
      active_(shared_ && multiplier.decoded != nullptr ? *multiplier.decoded : multiplier),
      key_depth_(round_up(call.params.keys.width, line_depth(multiplier.right))),
      value_panel_count_(ceil_div(call.params.values.width, kPanelWidth)),
      value_pointers_(reinterpret_cast<const std::byte**>(scratch)),
      key_scratch_(scratch + pointer_bytes(call.params.values.width)),
      value_scratch_(key_scratch_ + tile_bytes(multiplier.right, call.params.keys.width)),
      decoded_scratch_(value_scratch_ + tile_bytes(multiplier.right, call.params.values.width)) {}

int64_t TileLoader::value_step() const {
  return value_head_.cache().is_classic() ? kClassicValueStep
                                          : std::max<int64_t>(stored_.tile_depth, 2);
}

Range TileLoader::load(Range keys, Range next_keys) {
  const bool first_tile = keys_.empty();
  keys_ = keys;
  columns_ = keys.rounded_out(kColumnStep);
  if (shared_) {
    find_key_panels(keys_.rounded_out(kPanelWidth));
    shared_values_ = gather_values(keys_.rounded_out(value_step()));
    if (&active_ != &stored_) decode_tile();
  } else {
    start_lookahead(next_keys, first_tile);
  }
  return keys;
}

void TileLoader::start_lookahead(Range next_keys, bool first_tile) {
  // A panel, or a classic page, spreads each key over all of its bytes.
  const PagedCache& values = value_head_.cache();
  const int64_t page = values.page_size <= kKeyTile ? values.page_size : 1;
  const int64_t row_unit = values.is_classic() ? page : 1;
  const int64_t key_unit = has_key_panels(key_head_.cache()) ? kPanelWidth : row_unit;
  lookahead_ =
      Lookahead({{{&key_head_, keys_.rounded_out(key_unit)},
                  {&value_head_, keys_.rounded_out(has_value_panels(values) ? page : row_unit)},
                  {&key_head_, next_keys.empty() ? next_keys : next_keys.rounded_out(key_unit)}}});
  const int64_t lead = std::min(kLeadBytes, keys_.size() * key_head_.row_bytes());
  first_tile ? lookahead_.prefetch(lead) : lookahead_.skip(lead);
}

// Takes whole panels.
void TileLoader::find_key_panels(Range keys) {
  const PagedCache& cache = key_head_.cache();
  if (has_key_panels(cache)) {
    return key_head_.for_each_run(keys, [&](const CacheHead::Run& run) {
      for (int64_t i = 0; i < run.keys.size(); i += kPanelWidth) {
        key_panel_of(run.keys.begin + i) = run.page + (run.offset + i) * cache.row_stride;
      }
    });
  }
  RowTable rows;
  const Range present = keys.within(keys_);
  if (!cache.is_classic()) key_head_.list_rows(rows.data(), present);
  std::byte* panel = key_scratch_;
  for (int64_t key = keys.begin; key < keys.end; key += kPanelWidth) {
    lookahead_.prefetch(gather_share(key_head_, kPanelWidth));
    if (cache.is_classic()) {
      pack_classic_keys(panel, key_head_, present.within({key, key + kPanelWidth}));
    } else {
      ChannelRows channels;
      for (int64_t i = 0; i < kPanelWidth; ++i) {
        channels[i] = rows[std::clamp(key + i, present.begin, present.end - 1) - present.begin];
      }
      pack_channels(cache.dtype(), panel, channels, cache.width);
    }
    key_panel_of(key) = panel;
    panel += panel_bytes(cache.dtype(), key_depth_);
  }
}

// A weight of zero would not cancel a NaN, so columns outside the tile's keys become zero.
TileLoader::Segment TileLoader::gather_values(Range columns) {
  const PagedCache& cache = value_head_.cache();
  const PanelRun target = {.first = value_scratch_,
                           .stride = panel_bytes(cache.dtype(), columns.size()),
                           .channels = cache.width};
  const Range keys = columns.within(keys_);
  if (has_value_panels(cache)) {
    copy_value_panels(target, columns.begin, keys.rounded_out(2));
  } else if (cache.is_classic()) {
    copy_value_pages(target, columns.begin, keys);
  } else {
    copy_value_rows(target, columns.begin, keys);
  }
  clear_steps(cache.dtype(), target, {0, keys.begin - columns.begin});
  clear_steps(cache.dtype(), target, {keys.end - columns.begin, columns.size()});
  return {columns, target};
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

void TileLoader::copy_value_rows(const PanelRun& target, int64_t origin, Range keys) {
  RowTable rows;
  value_head_.list_rows(rows.data() + (keys.begin - origin), keys);
  for (int64_t key = round_down(keys.begin, kPanelWidth); key < keys.end; key += kPanelWidth) {
    const Range part = keys.within({key, key + kPanelWidth});
    const int64_t step = part.begin - origin;
    lookahead_.prefetch(gather_share(value_head_, part.size()));
    put_steps(value_head_.cache().dtype(), target, step,
              std::span(rows).subspan(step, part.size()));
  }
}

void TileLoader::copy_value_pages(const PanelRun& target, int64_t origin, Range keys) {
  for (int64_t key = origin; key < keys.end; key += kClassicValueStep) {
    const Range part = keys.within({key, key + kClassicValueStep});
    lookahead_.prefetch(gather_share(value_head_, part.size()));
    pack_classic_values(target, origin, value_head_, part);
  }
}

void TileLoader::decode_tile() {
  std::byte* target = decoded_scratch_;
  const Range wanted = keys_.rounded_out(kPanelWidth);
  for (int64_t key = wanted.begin; key < wanted.end; key += kPanelWidth) {
    stored_.decode(target, key_panel_of(key), key_depth_);
    key_panel_of(key) = target;
    target += panel_bytes(active_.right, key_depth_);
  }
  auto& [keys, panels] = shared_values_;
  const int64_t stride = panel_bytes(active_.right, keys.size());
  for (int64_t panel = 0; panel < value_panel_count_; ++panel) {
    stored_.decode(target + panel * stride, panels.first + panel * panels.stride, keys.size());
  }
  panels.first = target;
  panels.stride = stride;
}

void TileLoader::multiply_keys(const Strip& strip, Range columns) {
  const Range wanted = columns.within(keys_.rounded_out(kPanelWidth));
  const bool in_place = has_key_panels(key_head_.cache());
  const int64_t bytes = panel_bytes(active_.right, key_depth_);
  const int64_t piece = shared_ || in_place ? kKeyTile : kGatheredKeys;
  for (int64_t key = wanted.begin; key < wanted.end; key += piece) {
    const Range keys = wanted.within({key, key + piece});
    if (!shared_) find_key_panels(keys);
    const std::byte* const* panels = &key_panel_of(key);
    const int64_t count = keys.size() / kPanelWidth;
    std::array<const std::byte*, kKeyTile / kPanelWidth> upcoming;
    for (int64_t i = 0; i < count; ++i) {
      upcoming[i] = product_prefetches(in_place, i) ? lookahead_.take(bytes, panels[i]) : panels[i];
    }
    active_.multiply({.left = strip.left,
                      .left_stride = strip.left_stride,
                      .rows = strip.rows,
                      .panels = panels,
                      .upcoming = upcoming.data(),
                      .panel_count = count,
                      .depth = key_depth_,
                      .sums = strip.sums + (key - columns.begin),
                      .sums_stride = strip.sums_stride,
                      .accumulate = false});
  }
}

void TileLoader::multiply_values(const Strip& strip, Range columns) {
  if (shared_) return multiply_segment(strip, columns, shared_values_);
  const auto gather_and_multiply = [&](Range keys) {
    if (!keys.empty()) multiply_segment(strip, columns, gather_values(keys));
  };
  const PagedCache& cache = value_head_.cache();
  const int64_t step = value_step();
  const Range wanted = keys_.rounded_out(step);
  if (!has_value_panels(cache) || cache.page_size % step != 0) {
    for (int64_t key = wanted.begin; key < wanted.end; key += kGatheredKeys) {
      gather_and_multiply(wanted.within({key, key + kGatheredKeys}));
    }
    return;
  }
  const Range whole_steps = {round_up(keys_.begin, step), round_down(keys_.end, step)};
  if (whole_steps.empty()) return gather_and_multiply(wanted);
  gather_and_multiply({wanted.begin, whole_steps.begin});
  value_head_.for_each_run(whole_steps, [&](const CacheHead::Run& run) {
    multiply_segment(strip, columns, {run.keys, value_panels(cache, run.page, run.offset)});
  });
  gather_and_multiply({whole_steps.end, wanted.end});
}

void TileLoader::multiply_segment(const Strip& strip, Range columns, const Segment& segment) {
  const Range keys = segment.keys.within(columns);
  if (keys.empty()) return;
  const bool in_place = has_value_panels(value_head_.cache());
  const std::byte** panels = value_pointers_;
  const std::byte** upcoming = panels + value_panel_count_;
  const std::byte* first =
      segment.panels.first + panel_bytes(active_.right, keys.begin - segment.keys.begin);
  const int64_t bytes = panel_bytes(active_.right, keys.size());
  for (int64_t panel = 0; panel < value_panel_count_; ++panel) {
    panels[panel] = first + panel * segment.panels.stride;
    upcoming[panel] =
        product_prefetches(in_place, panel) ? lookahead_.take(bytes, panels[panel]) : panels[panel];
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

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
