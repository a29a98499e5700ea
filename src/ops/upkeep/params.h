#pragma once

#include <span>

#include "core/views.h"
#include "tilewright/upkeep.h"

namespace tilewright {

/// One or more caches whose pages are spaced alike.
struct PageArrays {
  std::span<std::byte* const> starts;
  int64_t stride;  ///< In bytes.
  int64_t limit;   ///< Every cache of the call has this many pages.
  bool on_host;

  [[nodiscard]] std::byte* page(int64_t cache, int64_t index) const {
    return starts[cache] + index * stride;
  }
};

struct PagePair {
  int64_t source;
  int64_t target;
};

/// Page numbers. Those on the host have been checked.
struct PagePairs {
  Integers sources;
  Integers targets;
  bool on_host;

  static PagePairs of(std::span<PagePair> pairs) {
    if (pairs.empty()) return {.on_host = true};
    const auto column = [&](int64_t& first) {
      auto* const bytes = reinterpret_cast<std::byte*>(&first);
      return Integers(List(bytes, DType::kInt64, std::ssize(pairs), sizeof(PagePair)));
    };
    return {column(pairs[0].source), column(pairs[0].target), true};
  }
};

struct CopyPagesParams {
  static constexpr const char* kName = "copy_pages";
  PageArrays targets;
  PageArrays sources;
  PagePairs pairs;
  int64_t page_bytes;
  void (*copy_on_host)(const CopyPagesParams&);  ///< For a GPU that stages pages.
};

/// A page is a matrix of cells.
struct CellMatrix {
  int64_t rows;
  int64_t columns;
  int64_t cell_bytes;

  [[nodiscard]] int64_t cells() const { return rows * columns; }
};

struct TransposePagesParams {
  static constexpr const char* kName = "transpose_pages";
  PageArrays caches;
  PagePairs pages;  ///< Each is paired with itself.
  CellMatrix matrix;
};

struct AdvanceRequestsParams {
  static constexpr const char* kName = "advance_requests";
  Integers tokens;
  Integers positions;
  Integers slots;
  Integers key_counts;
  Integers sampled;
  IntegerTable page_table;
  Integers pages;
  Integers page_starts;  ///< Absent if there is no list to make.
  Integers page_counts;
  Integers last_counts;
  int64_t page_size;
  int64_t position_limit;  ///< From here on, positions have no page or do not fit the outputs.
  int64_t page_limit;      ///< The same for pages and their slots.
  int64_t token_limit;     ///< The largest that `tokens` holds.
  int64_t list_limit;      ///< The most pages that the list takes.

  [[nodiscard]] TILEWRIGHT_INLINE bool holds_token(int64_t token) const {
    return -token_limit - 1 <= token && token <= token_limit;
  }

  [[nodiscard]] TILEWRIGHT_INLINE int64_t page_at(int64_t request, int64_t position) const {
    return page_table(request, position / page_size);
  }

  TILEWRIGHT_INLINE void advance(int64_t request) const {
    const int64_t position = key_counts[request];
    const int64_t page = page_at(request, position);
    tokens.set(request, sampled[request]);
    positions.set(request, position);
    slots.set(request, page < 0 ? -1 : page * page_size + position % page_size);
    key_counts.set(request, position + 1);
    if (!page_starts) return;
    page_counts.set(request, position / page_size + 1);
    last_counts.set(request, position % page_size + 1);
  }

  TILEWRIGHT_INLINE void pad(int64_t row) const {
    tokens.set(row, 0);
    positions.set(row, 0);
    slots.set(row, -1);
  }
};

struct MaskVocabularyParams {
  static constexpr const char* kName = "mask_vocabulary";
  Rows out;  ///< These three are of single elements.
  Rows outside;
  Rows ids;
  VocabularyShard shard;

  /// An id's row, or -1. The shard's numbers fit in a `T`.
  template <class T>
  [[nodiscard]] static TILEWRIGHT_INLINE T row_of(const VocabularyShard& shard, T id) {
    using Unsigned = std::make_unsigned_t<T>;
    const auto count = static_cast<Unsigned>(shard.end - shard.start);
    const auto added_count = static_cast<Unsigned>(shard.added_end - shard.added_start);
    const Unsigned own = static_cast<Unsigned>(id) - static_cast<Unsigned>(shard.start);
    const Unsigned added = static_cast<Unsigned>(id) - static_cast<Unsigned>(shard.added_start);
    const Unsigned later =
        added < added_count ? added + count + static_cast<Unsigned>(shard.padding) : ~Unsigned{0};
    return static_cast<T>(own < count ? own : later);
  }

  template <class T>
  TILEWRIGHT_INLINE void mask(int64_t index) const {
    const T row = row_of(shard, *ids.row<T>(index));
    *out.row<T>(index) = row < 0 ? 0 : row;
    *outside.row<bool>(index) = row < 0;
  }

  /// Calls `function.template operator()<T>()` with the type of the ids.
  template <class Function>
  void visit_ids(const Function& function) const {
    if (ids.dtype() == DType::kInt32) return function.template operator()<std::int32_t>();
    function.template operator()<int64_t>();
  }
};

struct CudaAttributeParams {
  static constexpr const char* kName = "cuda_attribute";
  int attribute;
  int* value;
};

}  // namespace tilewright
