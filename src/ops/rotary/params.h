#pragma once

#include "core/views.h"

namespace tilewright {

/// The heads of a query or key. An absent key has none.
struct RotaryHeads {
  Rows tokens;
  int64_t count = 0;
  int64_t stride = 0;  ///< In elements.
};

struct RotaryParams {
  static constexpr const char* kName = "rotary";
  RotaryHeads query;
  RotaryHeads key;
  IntegerGrid positions;
  IntegerGrid position_offsets;
  Rows cos_sin;
  int64_t pairs;  ///< Rotated in each head.
  int64_t channel_offset;
  bool interleaved;
  bool inverse;

  /// The row of `cos_sin` for a token. Unsigned, so that any sum is defined and one comparison
  /// checks it.
  [[nodiscard]] TILEWRIGHT_INLINE std::uint64_t table_row(int64_t token) const {
    return static_cast<std::uint64_t>(positions[token]) +
           (position_offsets ? position_offsets[token] : 0);
  }
};

}  // namespace tilewright
