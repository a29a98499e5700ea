// The step that the plain and the fused ops share.
#pragma once

#include "ops/quantize/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Quantises `groups` of one row, whose bf16, f16 or f32 values start at `values`.
void quantize_row(const Quantizer& quantizer, int64_t row, Range groups, const std::byte* values,
                  DType dtype);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
