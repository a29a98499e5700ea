#pragma once

#include "core/workspace.h"
#include "ops/grouped_linear/params.h"
#include "ops/quantized_linear/strips.h"

namespace tilewright {

struct HeadLinearParams {
  static constexpr const char* kName = "head_linear";
  StackedProduct product;  ///< Its x and out have a row for each head of each token.
  int64_t tokens;
  int64_t heads;
};

/// Where a step leaves its rows: in a tensor, or at slots of a cache.
struct RowTarget {
  Rows rows;  ///< Of a cache, its pages.
  Integers slots;
  int64_t page_size = 0;
  int64_t slot_stride = 0;   ///< In bytes, like the next.
  int64_t strip_stride = 0;  ///< 0 if rows are dense.

  [[nodiscard]] TILEWRIGHT_INLINE DType dtype() const { return rows.dtype(); }

  /// Null for a slot outside the cache.
  [[nodiscard]] TILEWRIGHT_INLINE std::byte* row(int64_t index) const {
    if (!slots) return rows.row(index);
    const int64_t slot = slots[index];
    if (slot < 0 || slot >= rows.count() * page_size) return nullptr;
    return rows.row(slot / page_size) + slot % page_size * slot_stride;
  }

  /// Where a byte of a row lies.
  [[nodiscard]] TILEWRIGHT_INLINE int64_t offset_of(int64_t byte) const {
    return strip_stride == 0 ? byte : (byte / kStripBytes) * strip_stride + byte % kStripBytes;
  }
};

/// How values become int8 codes.
struct Coding {
  Floats scales;  ///< Rows take them in turn. Without them, each row's is max |v| / 127.
  bool multiplies = false;
  bool rounds_to_half = false;  ///< After adding `offset`.
  const std::int8_t* offset = nullptr;
  float* found_scales = nullptr;
  std::int32_t* zeros = nullptr;  ///< Receive -1, at which a product adds its `weight_sums`.
};

/// Normalises rows if there is a `weight`, and stores them as x's dtype or as codes.
struct RowStep {
  Rows x;
  int64_t width = 0;
  const void* weight = nullptr;
  const void* bias = nullptr;
  float eps = 0;
  Rows copy;  ///< If present, it gets the rows in x's dtype too.
  Coding coding;
  RowTarget target;
};

struct RotationStep {
  Rows x;
  int64_t width;
  int64_t heads;  ///< Consecutive rows that share their angles.
  Rows cos;
  Rows sin;
  RowTarget target;
};

/// The steps, in order. The two that quantise are left out if they have no `x`.
struct ProjectLatentParams {
  static constexpr const char* kName = "project_latent";
  RowStep quantize_x;
  QuantizedLinearParams down;
  RowStep query_norm;
  RowStep latent_norm;
  RotationStep key_rope;
  QuantizedLinearParams up;
  RotationStep query_rope;
  HeadLinearParams absorb;
  RowStep quantize_query;

  /// The same steps, with what passes between them in `slab`.
  [[nodiscard]] ProjectLatentParams connected(Slab& slab) const {
    ProjectLatentParams steps = *this;
    const DType dtype = query_rope.target.dtype();
    const int64_t tokens = absorb.tokens;
    const auto take_rows = [&](DType own, int64_t count, int64_t width) {
      const int64_t stride = round_up(width, kCacheLine / size_of(own));
      return Tensor::contiguous(slab.take<std::byte>(count * stride * size_of(own)), own,
                                {count, stride});
    };
    const auto feed = [&](RowStep& step, QuantizedLinearParams& product) {
      const bool is_int8 = product.weight.code == WeightCode::kInt8;
      product.x = step.target.rows =
          Rows(take_rows(is_int8 ? DType::kInt8 : dtype, tokens, step.width));
      if (is_int8 && !step.coding.scales) {
        product.x_scales = {step.coding.found_scales = slab.take<float>(tokens), 1};
      }
      if (product.weight_sums.count() == 0) return;
      step.coding.zeros = slab.take<std::int32_t>(tokens);
      product.x_zeros = Integers(Tensor::contiguous(step.coding.zeros, DType::kInt32, {tokens}));
    };
    if (quantize_x.x) feed(steps.quantize_x, steps.down);
    const Rows joined(take_rows(dtype, tokens, down.weight.channels));
    steps.latent_norm.x = steps.down.epilogue.out = joined;
    steps.key_rope.x = joined.moved(latent_norm.width * size_of(dtype));
    steps.query_norm.x = steps.key_rope.x.moved(key_rope.width * size_of(dtype));
    feed(steps.query_norm, steps.up);

    QuantizedLinearParams& by_head = steps.absorb.product.first;
    Tensor query = take_rows(dtype, tokens, up.weight.channels);
    steps.up.epilogue.out = Rows(query);
    query.rank = 3;
    query.shape = {tokens, absorb.heads, by_head.weight.depth + query_rope.width};
    query.strides = {query.strides[0], query.shape[2], 1};
    by_head.x = Rows(query);
    steps.query_rope.x = by_head.x.moved(by_head.weight.depth * size_of(dtype));
    if (quantize_query.target.rows) {
      by_head.epilogue.out = steps.quantize_query.x =
          Rows(take_rows(dtype, tokens * absorb.heads, quantize_query.width));
    }
    return steps;
  }

  [[nodiscard]] int64_t scratch_bytes() const {
    Slab slab;
    static_cast<void>(connected(slab));
    return slab.used();
  }
};

}  // namespace tilewright
