// The multipliers that each level builds, by the dtype of their panels.
#pragma once

#include "cpu/multiply/multiplier.h"

namespace tilewright::cpu {

namespace avx2 {
const Multiplier& fma_multiplier(DType right);
}
namespace avx512 {
const Multiplier& fma_multiplier(DType right);
}
namespace avx512_bf16 {
const Multiplier& dot_multiplier(DType right);
}
namespace amx {
const Multiplier& tile_multiplier(DType right);
}
namespace amx_emulated {
const Multiplier& tile_multiplier(DType right);
}

}  // namespace tilewright::cpu
