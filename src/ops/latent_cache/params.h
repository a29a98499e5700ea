#pragma once

#include "core/views.h"
#include "formats/latent.h"

namespace tilewright {

/// Quantised tokens, as three tensors.
struct LatentPlanes {
  Rows values;
  Rows rope;
  Rows scales;

  [[nodiscard]] TILEWRIGHT_INLINE LatentToken token(int64_t index) const {
    return {values.row<Float8E4M3>(index), rope.row(index), scales.row<std::uint8_t>(index)};
  }
};

/// Where in a cache each token of a call goes.
struct LatentPages {
  List pages;
  int64_t page_size;
  Integers slots;

  /// Null for a slot outside the cache.
  [[nodiscard]] TILEWRIGHT_INLINE LatentToken token(int64_t index) const {
    const int64_t slot = slots[index];
    if (slot < 0 || slot >= pages.count() * page_size) return {};
    std::byte* const page = pages.row(slot / page_size);
    const int64_t offset = slot % page_size;
    std::byte* const data = page + offset * LatentToken::kDataBytes;
    return {reinterpret_cast<Float8E4M3*>(data), data + LatentToken::kValues,
            reinterpret_cast<std::uint8_t*>(page + page_size * LatentToken::kDataBytes +
                                            offset * LatentToken::kScaleBytes)};
  }
};

struct QuantizeLatentParams {
  static constexpr const char* kName = "quantize_latent";
  LatentPlanes target;
  Rows key;
};

struct StoreLatentParams {
  static constexpr const char* kName = "store_latent";
  LatentPages target;
  LatentPlanes source;
};

struct WriteLatentCacheParams {
  static constexpr const char* kName = "write_latent_cache";
  LatentPages target;
  Rows key;
};

}  // namespace tilewright
