// The indexer's scores: keys become panels a tile at a time, and each token's heads are the rows.
#pragma once

#include "core/workspace.h"
#include "cpu/multiply/multiplier.h"
#include "ops/indexer/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// One worker's buffers, for a few tokens of one request at a time.
class KeyScorer {
 public:
  static constexpr int64_t kTileKeys = 64;
  static constexpr int64_t kMaxTokens = 16;

  KeyScorer(const SelectKeysParams& params, Scratch& scratch);

  /// Writes the negated scores of `keys`, which start a tile, to a row for each token. Rows have
  /// room for whole tiles. NaN becomes infinity, and -0 becomes 0.
  void score(float* costs, int64_t stride, const IndexedRequest& request, Range tokens, Range keys);

 private:
  static constexpr int64_t kPanels = kTileKeys / kPanelWidth;

  struct Tile {
    const std::byte* keys[kTileKeys];
    float scales[kTileKeys];
  };

  void load_queries(Range tokens);
  void locate(Tile& tile, const IndexedRequest& request, Range keys) const;
  void pack(const Tile& tile, int64_t panel);
  template <bool kIsInt8>
  void add_heads(float* costs, int64_t token, const Tile& tile) const;

  const SelectKeysParams& params_;
  bool is_int8_;
  const Multiplier& multiplier_;
  int64_t depth_;
  int64_t left_stride_;
  int64_t panel_stride_;
  std::byte* left_;
  float* weights_;
  std::int32_t* offsets_;  // What int8 sums lose, since panels hold keys + 128.
  std::byte* padded_keys_;
  std::byte* panels_;
  float* sums_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
