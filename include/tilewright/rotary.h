#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct RotaryOptions {
  /// Needed when the heads are flattened into one dimension; 0 takes it from the shape.
  std::int64_t head_size = 0;
  /// Pairs channel 2i with 2i + 1 (GPT-J) instead of i with i + r/2 (NeoX).
  bool interleaved = false;
  std::int64_t channel_offset = 0;  ///< The first of the r rotated channels of a head.
  bool inverse = false;             ///< Rotates by the opposite angle.
  Tensor position_offsets;          ///< One integer per token, added to its position.
};

/// Rotates `query` and the optional `key` in place. Both are `[…, heads, head_size]` or
/// `[…, heads · head_size]`, where `[…]` is the shape of `positions`. Row p of `cos_sin`
/// `[max_position, r]` holds position p's r/2 cosines, then its r/2 sines.
TILEWRIGHT_API void rotary(const Tensor& query, const Tensor& key, const Tensor& positions,
                           const Tensor& cos_sin, const RotaryOptions& options = {});

}  // namespace tilewright
