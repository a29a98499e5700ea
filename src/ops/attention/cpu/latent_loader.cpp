#include "ops/attention/cpu/latent_loader.h"

#include <algorithm>
#include <cstring>

#include "cpu/panel_copy.h"
#include "cpu/simd/simd.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

// A piece is as wide as a multiplier's registers, and takes up to half of L1.
constexpr int64_t kPiecePanels = 4;
constexpr int64_t kPieceWidth = kPiecePanels * kPanelWidth;
constexpr int64_t kPieceKeyBytes = 384;
constexpr int64_t kPieceBytes = kPieceWidth * std::max(kPieceKeyBytes, kListedKeys * 4);
constexpr int64_t kUnpackedStride = spread_stride(LatentToken::kWidth * sizeof(BFloat16));

int64_t zero_bytes(const AttentionCall& call) {
  const int64_t width = std::max(call.params.widest(), call.rope_width());
  return round_up(width * size_of(call.operand_dtype()), kCacheLine);
}

int64_t pieces_in_tile(const AttentionCall& call) {
  const auto key_pieces = [&](int64_t width) {
    return kListedKeys / kPieceWidth *
           ceil_div(width * size_of(call.operand_dtype()), kPieceKeyBytes);
  };
  return key_pieces(call.params.keys.width) + key_pieces(call.rope_width()) +
         ceil_div(call.params.values.width, kPieceWidth);
}

void prefetch_bytes(const std::byte* first, int64_t count) {
  for (int64_t offset = 0; offset < count; offset += kCacheLine) prefetch(first + offset);
}

// A code times a power of two is exact in bf16.
void unpack_token(std::byte* target, const std::byte* data, const std::byte* scales) {
  const auto* codes = reinterpret_cast<const Float8E4M3*>(data);
  auto* values = reinterpret_cast<BFloat16*>(target);
  for (int tile = 0; tile < LatentToken::kTiles; ++tile) {
    const F32 scale = splat(decode_e8m0(static_cast<int>(scales[tile])));
    TILEWRIGHT_UNROLL
    for (int i = 0; i < LatentToken::kTile / kLanes; ++i, codes += kLanes, values += kLanes) {
      store(values, load(codes) * scale);
    }
  }
  std::memcpy(target + LatentToken::kValues * sizeof(BFloat16), codes, LatentToken::kRopeBytes);
}

}  // namespace

int64_t LatentLoader::scratch_bytes(const AttentionCall& call, const Multiplier& /*multiplier*/) {
  return kPieceBytes + zero_bytes(call) + (call.is_packed() ? kListedKeys * kUnpackedStride : 0);
}

LatentLoader::LatentLoader(const AttentionCall& call, const AttentionTask& task,
                           const Multiplier& multiplier, std::byte* scratch)
    : call_(call),
      task_(task),
      multiplier_(multiplier),
      element_bytes_(size_of(multiplier.right)),
      side_bytes_(call.is_packed() ? LatentToken::kTiles : call.rope_width() * element_bytes_),
      keys_per_piece_(ceil_div(kListedKeys, pieces_in_tile(call))),
      piece_(scratch),
      zeros_(piece_ + kPieceBytes),
      unpacked_(zeros_ + zero_bytes(call)),
      current_(),
      next_() {
  std::fill(zeros_, unpacked_, std::byte{});
}

Range LatentLoader::load(Range keys, Range next_keys) {
  if (next_.asked.begin != keys.begin || next_.asked.end != keys.end) {
    next_.find(call_, task_, keys);
    unfetched_ = next_.indices();
  }
  prefetch_keys(unfetched_.size());
  current_ = next_;
  next_.find(call_, task_, next_keys);
  unfetched_ = next_.indices();
  if (call_.is_packed()) unpack();

  const Range indices = current_.indices();
  for (auto* rows : {&current_.key_rows, &current_.value_rows, &current_.side_rows}) {
    std::fill(rows->begin(), rows->begin() + indices.begin, zeros_);
    std::fill(rows->begin() + indices.end, rows->end(), zeros_);
  }
  return current_.keys;
}

void LatentLoader::unpack() {
  const Range indices = current_.indices();
  for (int64_t i = indices.begin; i < indices.end; ++i) {
    std::byte* const row = unpacked_ + i * kUnpackedStride;
    unpack_token(row, current_.key_rows[i], current_.side_rows[i]);
    current_.key_rows[i] = current_.value_rows[i] = row;
  }
}

const std::byte* LatentLoader::take_upcoming() {
  const int64_t index = unfetched_.begin++;
  prefetch_bytes(next_.side_rows[index], side_bytes_);
  if (next_.value_rows[index] != next_.key_rows[index]) {
    prefetch_bytes(next_.value_rows[index], call_.params.values.row_bytes);
  }
  return next_.key_rows[index];
}

void LatentLoader::prefetch_keys(int64_t count) {
  for (; count > 0; --count) prefetch_bytes(take_upcoming(), call_.params.keys.row_bytes);
}

void LatentLoader::multiply_keys(const Strip& strip, Range columns) {
  const int64_t width = call_.params.keys.width;
  multiply_channels(strip, columns, current_.key_rows, width, false);
  Strip rope = strip;
  rope.left += round_up(width, kDepthPadding) * size_of(multiplier_.left);
  multiply_channels(rope, columns, current_.side_rows, call_.rope_width(), true);
}

void LatentLoader::multiply_channels(const Strip& strip, Range columns,
                                     const RowList::Addresses& rows, int64_t width,
                                     bool accumulate) {
  const DType dtype = multiplier_.right;
  const int64_t step = kPieceKeyBytes / element_bytes_;
  for (int64_t key = columns.begin; key < columns.end; key += kPieceWidth) {
    const int64_t panel_count = std::min(kPieceWidth, columns.end - key) / kPanelWidth;
    for (int64_t channel = 0; channel < width; channel += step) {
      const int64_t channels = std::min(step, width - channel);
      const int64_t depth = round_up(channels, line_depth(dtype));
      for (int64_t panel = 0; panel < panel_count; ++panel) {
        const std::byte* const* first = &rows[key % kListedKeys + panel * kPanelWidth];
        ChannelRows sources;
        for (int64_t i = 0; i < kPanelWidth; ++i) sources[i] = first[i] + channel * element_bytes_;
        pack_channels(dtype, piece_ + panel * panel_bytes(dtype, depth), sources, channels);
      }
      Strip part = strip;
      part.left += channel * size_of(multiplier_.left);
      part.sums += key - columns.begin;
      multiply_piece(part, panel_count, depth, accumulate || channel > 0);
    }
  }
}

void LatentLoader::multiply_values(const Strip& strip, Range columns) {
  const DType dtype = multiplier_.right;
  const int64_t width = call_.params.values.width;
  const int64_t depth = columns.size();
  const std::byte* const* rows = &current_.value_rows[columns.begin % kListedKeys];
  for (int64_t channel = 0; channel < width; channel += kPieceWidth) {
    const PanelRun panels = {.first = piece_,
                             .stride = panel_bytes(dtype, depth),
                             .channels = std::min(kPieceWidth, width - channel)};
    RowList::Addresses sources;
    for (int64_t i = 0; i < depth; ++i) sources[i] = rows[i] + channel * element_bytes_;
    put_steps(dtype, panels, 0, std::span(sources).first(depth));
    Strip part = strip;
    part.sums += channel;
    multiply_piece(part, ceil_div(panels.channels, kPanelWidth), depth, true);
  }
}

// A product prefetches one row for each panel, so it is cut into as many as the rows need.
void LatentLoader::multiply_piece(const Strip& strip, int64_t panel_count, int64_t depth,
                                  bool accumulate) {
  const int64_t bytes = panel_bytes(multiplier_.right, depth);
  const int64_t passes = ceil_div(strip.rows, multiplier_.tile_rows);
  int64_t owed = std::min(keys_per_piece_, unfetched_.size());
  const int64_t products = std::clamp<int64_t>(ceil_div(owed, panel_count), 1, passes);
  if (const int64_t excess = owed - products * panel_count; excess > 0) {
    prefetch_keys(excess);
    owed -= excess;
  }
  std::array<const std::byte*, kPiecePanels> panels;
  std::array<const std::byte*, kPiecePanels> upcoming;
  const int64_t upcoming_line = ceil_div(call_.params.keys.row_bytes, bytes / kCacheLine);
  for (int64_t product = 0; product < products; ++product) {
    const Range own = share_of(passes, products, product);
    const int64_t row = own.begin * multiplier_.tile_rows;
    const int64_t fetched = share_of(owed, products, product).size();
    for (int64_t i = 0; i < panel_count; ++i) {
      panels[i] = piece_ + i * bytes;
      upcoming[i] = i < fetched ? take_upcoming() : panels[i];
    }
    multiplier_.multiply({.left = strip.left + row * strip.left_stride,
                          .left_stride = strip.left_stride,
                          .rows = std::min(own.end * multiplier_.tile_rows, strip.rows) - row,
                          .panels = panels.data(),
                          .upcoming = upcoming.data(),
                          .panel_count = panel_count,
                          .depth = depth,
                          .sums = strip.sums + row * strip.sums_stride,
                          .sums_stride = strip.sums_stride,
                          .accumulate = accumulate,
                          .upcoming_line = upcoming_line});
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
