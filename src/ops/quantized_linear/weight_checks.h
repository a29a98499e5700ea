// The checks that turn a `QuantizedWeight` into a `WeightView`.
#pragma once

#include "core/checks.h"
#include "ops/quantized_linear/weight.h"

namespace tilewright {

/// The channels and inputs of a matrix.
struct WeightShape {
  int64_t channels;
  int64_t depth;
};

/// A row for each index of the first dimension.
ByteRows byte_rows_of(const Tensor& tensor);

/// The largest matrix that `codes`, which has two dimensions, can hold. For formats that can be
/// repacked.
WeightShape capacity_of(const Tensor& codes, WeightFormat format, WeightCode code);

/// Checks that `codes` is the tensor of a `shape` matrix in `format`, and views it.
ByteRows check_codes(const Checks& checks, const Argument& argument, const char* name,
                     const Tensor& codes, WeightFormat format, WeightCode code, WeightShape shape);

/// The same for scales or zeros in tiles of channels. `groups` may be `kAnySize`.
GroupTable check_tiles(const Argument& argument, const Tensor& tensor, int64_t channels,
                       int64_t groups);

/// Gives `view` its scales, offsets and zeros, and the count and size of their groups.
void check_group_tables(Checks& checks, const QuantizedWeight& weight, WeightView& view);

/// Declares the tensors of `weight` to `checks`. That is enough to move them.
WeightView check_weight(Checks& checks, const QuantizedWeight& weight, WeightShape shape);

/// Requires each input to be in one of the groups, which decoding it needs.
void check_group_size(const Checks& checks, const WeightView& weight);

/// For after `checks.finish`. A GPU guards indices in its kernels instead.
void check_indices(const Checks& checks, const Device& device, const WeightView& weight);

}  // namespace tilewright
