// Random numbers that are a pure function of a seed and a step, on any back end.
#pragma once

#include "core/common.h"

namespace tilewright {

/// SplitMix64's output function: a bijection in which every input bit reaches every output bit.
TILEWRIGHT_INLINE constexpr std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
  return bits ^ bits >> 31;
}

/// Uniform in [0, 1). The seed is mixed first, so that nearby seeds are not shifted sequences.
TILEWRIGHT_INLINE constexpr double uniform_at(std::uint64_t seed, std::uint64_t step) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15ULL;
  const std::uint64_t bits = mix_bits(mix_bits(seed + kGoldenRatio) + (step + 1) * kGoldenRatio);
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

}  // namespace tilewright
