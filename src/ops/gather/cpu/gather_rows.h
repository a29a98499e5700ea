// Vector gathers have no narrow form, and are no faster than these loads.
#pragma once

#include <array>

#include "core/common.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// out[row][i] = x[row][columns[i]], for i below `count`. An index is loaded once for all rows.
template <class T, std::size_t kRows, class Columns>
TILEWRIGHT_INLINE void gather_rows(std::array<T*, kRows> out, std::array<const T*, kRows> x,
                                   Columns columns, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t column = columns[i];
    TILEWRIGHT_UNROLL
    for (std::size_t row = 0; row < kRows; ++row) out[row][i] = x[row][column];
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
