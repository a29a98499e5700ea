// The norm on the calling thread, for ops that go on to use its result.
#pragma once

#include "ops/norm/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

void normalize(const RmsNormParams& params, Range rows);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
