#pragma once

#include "core/checks.h"
#include "core/views.h"
#include "tilewright/kv_cache.h"

namespace tilewright {

/// A `[tokens, heads, width]` tensor.
struct HeadRows {
  HeadRows() = default;
  explicit HeadRows(const Tensor& tensor)
      : data(static_cast<std::byte*>(tensor.data)),
        dtype(tensor.dtype),
        token_stride(tensor.strides[0] * size_of(dtype)),
        head_stride(tensor.strides[1] * size_of(dtype)) {}

  [[nodiscard]] TILEWRIGHT_INLINE std::byte* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }

  /// Whether every row starts at a multiple of `bytes`, a power of two.
  [[nodiscard]] bool aligned_to(int64_t bytes) const {
    return (reinterpret_cast<std::intptr_t>(data) | token_stride | head_stride) % bytes == 0;
  }

  std::byte* data = nullptr;
  DType dtype = DType::kOther;
  int64_t token_stride = 0;  ///< In bytes, as is `head_stride`.
  int64_t head_stride = 0;
};

/// A key cache or a value cache.
struct PagedCache {
  static constexpr int64_t kClassicChunkBytes = 16;

  PagedCache() = default;
  PagedCache(const Tensor& tensor, Layout layout, float scale)
      : pages(tensor),
        layout(layout),
        scale(scale),
        page_count(tensor.size(0)),
        heads(tensor.size(1)),
        page_size(tensor.size(2)),
        width(tensor.size(3)),
        row_bytes(width * size_of(tensor.dtype)),
        row_stride(tensor.stride(2) * size_of(tensor.dtype)) {}

  /// `[pages, heads, width / chunk, page_size, chunk]`, or for values `[pages, heads, width,
  /// page_size]`.
  static PagedCache classic(const Tensor& tensor, float scale) {
    PagedCache cache(tensor, Layout::kRows, scale);
    cache.chunk = tensor.rank == 5 ? tensor.size(4) : 1;
    cache.page_size = tensor.size(3);
    cache.width = tensor.size(2) * cache.chunk;
    cache.row_bytes = cache.row_stride = cache.width * size_of(tensor.dtype);
    return cache;
  }

  [[nodiscard]] TILEWRIGHT_INLINE bool is_classic() const { return chunk > 0; }
  [[nodiscard]] TILEWRIGHT_INLINE DType dtype() const { return pages.dtype; }

  /// Where a token's row is, or would be if the page were row-major.
  [[nodiscard]] TILEWRIGHT_INLINE std::byte* row(int64_t page, int64_t head, int64_t offset) const {
    return pages.at(page, head) + offset * row_stride;
  }

  /// Where one channel of a token is, unless the layout is packed.
  [[nodiscard]] TILEWRIGHT_INLINE std::byte* element(int64_t page, int64_t head, int64_t offset,
                                                     int64_t channel) const {
    if (!is_classic()) return row(page, head, offset) + channel * size_of(dtype());
    const int64_t inside = channel & (chunk - 1);
    return pages.at(page, head) +
           ((channel - inside) * page_size + offset * chunk + inside) * size_of(dtype());
  }

  HeadRows pages;
  Layout layout = Layout::kRows;
  float scale = 1.0F;
  int64_t page_count = 0;
  int64_t heads = 0;
  int64_t page_size = 0;
  int64_t width = 0;
  int64_t row_bytes = 0;
  int64_t row_stride = 0;  ///< In bytes.
  int64_t chunk = 0;       ///< In a classic page, how many channels of a token lie together.
};

struct CachePair {
  PagedCache keys;
  PagedCache values;
};

/// Checks two caches, which the caller has declared as `keys` and `values`.
CachePair check_caches(const Checks& checks, const Argument& keys, const Argument& values,
                       const Tensor& key_cache, const Tensor& value_cache,
                       const CacheOptions& options);

/// Where the rows of an int8 cache have their scales.
struct ScaleTable {
  explicit ScaleTable(const Tensor& tensor) : pages(tensor), stride(tensor.strides[2]) {}

  [[nodiscard]] TILEWRIGHT_INLINE float& at(int64_t page, int64_t head, int64_t offset) const {
    return reinterpret_cast<float*>(pages.at(page, head))[offset * stride];
  }

  HeadRows pages;
  int64_t stride;
};

struct WriteKvCacheParams {
  static constexpr const char* kName = "write_kv_cache";
  PagedCache key_cache;
  PagedCache value_cache;
  HeadRows key;
  HeadRows value;
  Integers slots;
  ScaleTable key_scales;
  ScaleTable value_scales;
};

struct MapSlotsParams {
  static constexpr const char* kName = "map_slots";
  Integers slots;
  Integers positions;
  IntegerTable page_table;
  Integers query_starts;
  int64_t page_size;
  int64_t page_limit;  ///< Slots of pages from here on do not fit in `slots`.

  [[nodiscard]] TILEWRIGHT_INLINE int64_t slot_of(int64_t request, int64_t position) const {
    const int64_t page = position < 0 ? -1 : page_table(request, position / page_size);
    return page < 0 ? -1 : page * page_size + position % page_size;
  }
};

}  // namespace tilewright
