// Whether strided views share memory.
#pragma once

#include "tilewright/tensor.h"

namespace tilewright {

/// Whether element i of `a` is element i of `b`, for every i.
bool same_view(const Tensor& a, const Tensor& b);

/// False only if `a` and `b` have no byte in common. Slices that cut one buffer along a
/// dimension, such as q and k of a fused projection, are recognised as apart.
bool may_overlap(const Tensor& a, const Tensor& b);

/// False only if no two elements of `tensor` have the same address.
bool may_overlap_itself(const Tensor& tensor);

}  // namespace tilewright
