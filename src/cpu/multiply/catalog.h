// The multipliers that each level builds, by what their panels hold.
#pragma once

#include "cpu/multiply/multiplier.h"

namespace tilewright::cpu {

namespace avx2 {
const Multiplier& fma_multiplier(DType right);
const Multiplier& quad_multiplier(Quads right);
}  // namespace avx2
namespace avx512 {
const Multiplier& fma_multiplier(DType right);
const Multiplier& quad_multiplier(Quads right);
}  // namespace avx512
namespace avx512_bf16 {
const Multiplier& dot_multiplier(DType right);
const Multiplier* quad_dot_multiplier(Quads right);
QuadWidener quad_widener(Quads right);
bool widen_mx(std::byte* target, const std::byte* panel, int64_t depth, const SpanWeights* scales);
}  // namespace avx512_bf16
namespace amx {
const Multiplier& tile_multiplier(DType right);
const Multiplier& quad_tile_multiplier();
}  // namespace amx
namespace amx_emulated {
const Multiplier& tile_multiplier(DType right);
const Multiplier& quad_tile_multiplier();
}  // namespace amx_emulated

}  // namespace tilewright::cpu
