// Weights in strips, as Ascend's NZ format has them: a matrix is cut into strips of columns that
// are 32 bytes wide, and each strip is stored whole. A row of `WeightView::codes` is one strip.
#pragma once

#include "ops/quantized_linear/weight.h"

namespace tilewright {

inline constexpr int kStripBytes = 32;

// Only the ops in latent_projection.h take these, so callers cannot name them.
// NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange)
/// Strips of an `[n, k]` matrix of int8 or 16-bit floats. n is padded to a multiple of 16.
inline constexpr auto kRowStrips = static_cast<WeightFormat>(64);
/// Strips of a `[k, n]` matrix of 16-bit floats.
inline constexpr auto kColumnStrips = static_cast<WeightFormat>(65);
// NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange)

constexpr bool is_in_strips(WeightFormat format) {
  return format == kRowStrips || format == kColumnStrips;
}

}  // namespace tilewright
