// Which lanes of a vector a load or store touches.
#pragma once

#include <type_traits>
#include <utility>

#include "core/common.h"

namespace tilewright::cpu {

/// All of them.
struct Full {};

/// The first `count`, which may be none. Other lanes load as zero and their memory is not touched.
struct Tail {
  int count;
};

template <class Lanes>
inline constexpr bool kIsFull = std::is_same_v<Lanes, Full>;

/// Splits the lanes of a double-width access into those of its two vectors of `kWidth`.
template <int kWidth, class Lanes>
TILEWRIGHT_INLINE Lanes first_half(Lanes lanes) {
  if constexpr (!kIsFull<Lanes>) lanes.count = lanes.count < kWidth ? lanes.count : kWidth;
  return lanes;
}
template <int kWidth, class Lanes>
TILEWRIGHT_INLINE Lanes second_half(Lanes lanes) {
  if constexpr (!kIsFull<Lanes>) lanes.count = lanes.count > kWidth ? lanes.count - kWidth : 0;
  return lanes;
}

/// Calls `body(index, lanes)` for each `kWidth` of `count` items, and once for what remains.
template <int kWidth, class Body>
TILEWRIGHT_INLINE void vectorize(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kWidth <= count; index += kWidth) body(index, Full{});
  if (index < count) body(index, Tail{static_cast<int>(count - index)});
}

/// Calls `body.template operator()<i>()` for each i below `kCount`.
template <int kCount, class Body>
TILEWRIGHT_INLINE void for_each_index(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body.template operator()<kIndex>(), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

}  // namespace tilewright::cpu
