#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// How to read a key cache and a value cache, each `[pages, kv_heads, page_size, head_size]`.
///
/// With `Layout::kRows` the first three strides are free, so an NHD cache is a transposed view.
/// With `Layout::kPacked` the last two dimensions are contiguous, and their order is private.
///
/// Keys of five dimensions mean vLLM's classic caches, which are contiguous within a head:
/// `[pages, kv_heads, head_size / x, page_size, x]`, where x elements are 16 bytes, and values
/// `[pages, kv_heads, head_size, page_size]`.
struct CacheOptions {
  Layout layout = Layout::kRows;
  float key_scale = 1.0F;  ///< An fp8 cache stores value / scale. Other caches need a scale of 1.
  float value_scale = 1.0F;
};

/// For int8 caches: f32 `[pages, kv_heads, page_size]`. Each row gets the scale
/// s = max |x| / 127 here, and is stored as round(x / s).
struct SlotScales {
  Tensor keys;
  Tensor values;
};

/// Stores token t of `key` and `value` `[tokens, kv_heads, head_size]` at `slots[t]`, which is
/// page · page_size + offset. A negative slot is skipped; of equal slots the last wins.
TILEWRIGHT_API void write_kv_cache(const Tensor& key_cache, const Tensor& value_cache,
                                   const Tensor& key, const Tensor& value, const Tensor& slots,
                                   const CacheOptions& options = {},
                                   const SlotScales& slot_scales = {});

/// slots[t] = the slot of `positions[t]` in the pages of t's request. Request r owns tokens
/// `query_starts[r]` up to `query_starts[r + 1]`, and row r of `page_table`. Other entries of
/// `slots` are left alone. A negative position or page gives -1.
TILEWRIGHT_API void map_slots(const Tensor& slots, const Tensor& positions,
                              const Tensor& page_table, const Tensor& query_starts,
                              std::int64_t page_size);

}  // namespace tilewright
