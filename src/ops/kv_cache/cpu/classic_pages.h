// Stores the rows of tokens in consecutive slots of a classic page.
#pragma once

#include "cpu/transpose.h"
#include "ops/kv_cache/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// `first` is the first token's first channel in the cache.
inline void put_classic_keys(const PagedCache& cache, std::byte* first,
                             std::span<const std::byte* const> rows) {
  constexpr int64_t kBytes = PagedCache::kClassicChunkBytes;
  const int64_t page_size = cache.page_size;
  const int64_t row_bytes = cache.row_bytes;
  for (int64_t byte = 0; byte < row_bytes; byte += kBytes) {
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      std::memcpy(first + byte * page_size + i * kBytes, rows[i] + byte, kBytes);
    }
  }
}

/// The same, for elements of the size of a `Unit`. Whole squares are transposed in registers.
template <class Unit>
void put_classic_values(const PagedCache& cache, std::byte* first,
                        std::span<const std::byte* const> rows) {
  using V = Vector<Unit>;
  const int64_t page_size = cache.page_size;
  const int64_t width = cache.width;
  const auto place = [&](int64_t token, int64_t channel) {
    return first + (channel * page_size + token) * sizeof(Unit);
  };
  const int64_t square_tokens = round_down(std::ssize(rows), V::kCount);
  const int64_t square_channels = round_down(width, V::kCount);
  for (int64_t token = 0; token < square_tokens; token += V::kCount) {
    for (int64_t channel = 0; channel < square_channels; channel += V::kCount) {
      typename V::Type square[V::kCount];
      TILEWRIGHT_UNROLL
      for (int i = 0; i < V::kCount; ++i)
        square[i] = V::load(rows[token + i] + channel * sizeof(Unit));
      V::transpose(square);
      TILEWRIGHT_UNROLL
      for (int i = 0; i < V::kCount; ++i) V::store(place(token, channel + i), square[i]);
    }
  }
  for (int64_t token = 0; token < std::ssize(rows); ++token) {
    const std::byte* const row = rows[token];
    for (int64_t channel = token < square_tokens ? square_channels : 0; channel < width;
         ++channel) {
      std::memcpy(place(token, channel), row + channel * sizeof(Unit), sizeof(Unit));
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
