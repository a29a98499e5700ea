#pragma once

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// out[…, i] = x[…, columns[i]], for elements of 1, 2 or 4 bytes.
TILEWRIGHT_API void gather_columns(const Tensor& out, const Tensor& x, const Tensor& columns);

}  // namespace tilewright
