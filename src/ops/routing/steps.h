// The arithmetic of routing, for every back end. `Float` is a float or a vector of them.
#pragma once

#include "ops/quantize/steps.h"

namespace tilewright {

/// Marks an expert or a group that can no longer be chosen. It is below every `finite` key.
inline constexpr float kExcluded = -kInfinity;

/// The nearest finite value, or the lowest for NaN.
template <class Float>
TILEWRIGHT_INLINE Float finite(Float value) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  return lesser(greater(value, all<Float>(-kLargest)), all<Float>(kLargest));
}

/// The greatest two of some values.
template <class Float>
struct BestTwo {
  Float first = all<Float>(kExcluded);
  Float second = all<Float>(kExcluded);

  TILEWRIGHT_INLINE void include(Float value) {
    second = greater(second, lesser(first, value));
    first = greater(first, value);
  }
};

}  // namespace tilewright
