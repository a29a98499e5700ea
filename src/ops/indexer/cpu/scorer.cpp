#include "ops/indexer/cpu/scorer.h"

#include <numeric>

#include "cpu/convert.h"
#include "cpu/panel_copy.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kQuad = 4;
constexpr int kUnsignedOffset = 128;

const Multiplier& multiplier_for(const SelectKeysParams& params) {
  const DType dtype = params.query.dtype();
  if (dtype != DType::kInt8) return select_multiplier(dtype, dtype);
  return select_multiplier(dtype, Quads::kBytes, params.heads, kCacheLine);
}

}  // namespace

KeyScorer::KeyScorer(const SelectKeysParams& params, Scratch& scratch)
    : params_(params),
      is_int8_(params.query.dtype() == DType::kInt8),
      multiplier_(multiplier_for(params)),
      depth_(round_up(params.size, line_depth(params.query.dtype()))),
      left_stride_(left_stride_for(multiplier_, depth_)),
      panel_stride_(panel_bytes(params.query.dtype(), depth_)),
      left_(scratch.take<std::byte>((kMaxTokens * params.heads + kRowPadding) * left_stride_)),
      weights_(scratch.take<float>(kMaxTokens * params.heads)),
      offsets_(scratch.take<std::int32_t>(kMaxTokens * params.heads)),
      padded_keys_(scratch.take<std::byte>(kPanelWidth * depth_)),
      panels_(scratch.take<std::byte>(kPanels * panel_stride_)),
      sums_(scratch.take<float>(round_up(params.heads, kRowPadding) * kTileKeys)) {}

void KeyScorer::load_queries(Range tokens) {
  for (int64_t row = 0; row < tokens.size() * params_.heads; ++row) {
    const std::byte* const query = params_.query.row(tokens.begin * params_.heads + row);
    copy_operand(left_ + row * left_stride_, multiplier_.left, query, params_.query.dtype(),
                 params_.size, left_stride_ / size_of(multiplier_.left));
    weights_[row] = params_.weight_of(tokens.begin + row / params_.heads, row % params_.heads);
    if (!is_int8_) continue;
    const auto* const codes = reinterpret_cast<const std::int8_t*>(query);
    offsets_[row] = kUnsignedOffset * std::accumulate(codes, codes + params_.size, 0);
  }
}

// The last of `keys` completes the tile.
void KeyScorer::locate(Tile& tile, const IndexedRequest& request, Range keys) const {
  for (int64_t done = 0; done < keys.size();) {
    const int64_t position = keys.begin + done;
    const int64_t page = params_.batch.page_of(request.index, position / params_.page_size);
    int64_t offset = request.keys.begin + position % params_.page_size;
    for (; done < keys.size() && offset < params_.page_size; ++done, ++offset) {
      tile.keys[done] = params_.pages.row(page) + offset * params_.key_stride;
      tile.scales[done] = is_int8_ ? params_.key_scales(page, offset) : 1.0F;
    }
  }
  std::fill(tile.keys + keys.size(), tile.keys + kTileKeys, tile.keys[keys.size() - 1]);
  std::fill(tile.scales + keys.size(), tile.scales + kTileKeys, 0.0F);
}

void KeyScorer::pack(const Tile& tile, int64_t panel) {
  ChannelRows rows;
  std::copy_n(tile.keys + panel * kPanelWidth, kPanelWidth, rows.begin());
  std::byte* const target = panels_ + panel * panel_stride_;
  if (!is_int8_) return pack_channels(params_.query.dtype(), target, rows, params_.size);
  for (int64_t i = 0; i < kPanelWidth && depth_ != params_.size; ++i) {
    std::copy_n(rows[i], params_.size, padded_keys_ + i * depth_);
    rows[i] = padded_keys_ + i * depth_;
  }
  pack_channels(DType::kFloat32, target, rows, depth_ / kQuad);
  for (std::byte* words = target; words < target + panel_stride_; words += sizeof(I32)) {
    store_words(words, load_words(words, Full{}) ^ static_cast<int>(0x80808080U), Full{});
  }
}

template <bool kIsInt8>
[[gnu::flatten]] void KeyScorer::add_heads(float* costs, int64_t token, const Tile& tile) const {
  constexpr int kVectors = kTileKeys / kLanes;
  const int64_t first_row = token * params_.heads;
  F32 totals[kVectors] = {};
  for (int64_t head = 0; head < params_.heads; ++head) {
    const F32 weight = splat(weights_[first_row + head]);
    TILEWRIGHT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // NOLINTNEXTLINE(misc-const-correctness): the int8 instance changes it.
      F32 dots = load(sums_ + head * kTileKeys + v * kLanes);
      if constexpr (kIsInt8) {
        dots = __builtin_convertvector(I32(dots) - offsets_[first_row + head], F32);
        dots = from_float16(to_float16(dots * SelectKeysParams::kInt8Factor));
      }
      totals[v] = fma(max(dots, F32{}), weight, totals[v]);
    }
  }
  TILEWRIGHT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const F32 cost = F32{} - totals[v] * load(tile.scales + v * kLanes);
    store(costs + v * kLanes, min(cost, splat(kInfinity)));
  }
}

void KeyScorer::score(float* costs, int64_t stride, const IndexedRequest& request, Range tokens,
                      Range keys) {
  const MultiplierScope scope(multiplier_, params_.heads);
  load_queries(tokens);
  const auto tile_at = [&](int64_t first) { return keys.within({first, first + kTileKeys}); };
  const std::byte* panels[kPanels];
  for (int64_t i = 0; i < kPanels; ++i) panels[i] = panels_ + i * panel_stride_;
  Tile tiles[2];
  locate(tiles[0], request, tile_at(keys.begin));
  for (int64_t first = keys.begin, side = 0; first < keys.end; first += kTileKeys, side ^= 1) {
    const bool is_last = first + kTileKeys >= keys.end;
    if (!is_last) locate(tiles[side ^ 1], request, tile_at(first + kTileKeys));
    // A panel's keys usually lie together, and are as many bytes as the panel.
    const std::byte* upcoming[kPanels];
    for (int64_t i = 0; i < kPanels; ++i) {
      pack(tiles[side], i);
      upcoming[i] = tiles[is_last ? side : side ^ 1].keys[i * kPanelWidth];
    }
    for (int64_t token = 0; token < tokens.size(); ++token) {
      multiplier_.multiply({.left = left_ + token * params_.heads * left_stride_,
                            .left_stride = left_stride_,
                            .rows = params_.heads,
                            .panels = panels,
                            .upcoming = upcoming,
                            .panel_count = kPanels,
                            .depth = depth_,
                            .sums = sums_,
                            .sums_stride = kTileKeys,
                            .upcoming_line = token == 0 ? kCacheLine : 0});
      float* const target = costs + token * stride + first;
      is_int8_ ? add_heads<true>(target, token, tiles[side])
               : add_heads<false>(target, token, tiles[side]);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
