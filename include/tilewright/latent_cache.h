// DeepSeek-V4's K cache. A token's 512 bf16 channels become 448 e4m3 `values`, in 7 tiles of 64
// that each have a power-of-two scale, and a copy of the 64 `rope` channels.
//
// A tile's scale byte is e + 127, for the least e with 448 · 2^e ≥ max(max |x|, 1e-8). It stores
// x · 2^-e, rounded to nearest even.
#pragma once

#include <cstdint>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Quantises `key` `[tokens, 512]` to `values` `[tokens, 448]`, `rope` `[tokens, 64]` and uint8
/// `scales` `[tokens, 7]`.
TILEWRIGHT_API void quantize_latent(const Tensor& values, const Tensor& rope, const Tensor& scales,
                                    const Tensor& key);

/// Stores token t of what `quantize_latent` made at `slots[t]`, which is page · page_size + offset.
/// A negative slot is skipped; a slot that is named twice holds either token, or parts of both.
///
/// `cache` is uint8 `[pages, 584 · page_size or more]`. A page holds 576 bytes for each token, its
/// values and then its rope, and after all those 8 bytes for each, of which 7 are its scales.
TILEWRIGHT_API void store_latent(const Tensor& cache, const Tensor& values, const Tensor& rope,
                                 const Tensor& scales, const Tensor& slots, std::int64_t page_size);

/// `quantize_latent` and `store_latent` in one pass.
TILEWRIGHT_API void write_latent_cache(const Tensor& cache, const Tensor& key, const Tensor& slots,
                                       std::int64_t page_size);

}  // namespace tilewright
