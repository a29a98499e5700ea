#include "cpu/multiply/multiplier.h"

#include "cpu/multiply/catalog.h"
#include "formats/fp8.h"
#include "tilewright/runtime.h"

namespace tilewright::cpu {
namespace {

// The bf16 instructions serve only operands that bf16 holds exactly.
bool takes_as_pairs(DType dtype) {
  const Isa isa = active_isa();
  return isa != Isa::kAvx2 && isa != Isa::kAvx512 &&
         (dtype == DType::kBFloat16 || is_float8(dtype));
}

}  // namespace

const Multiplier& select_multiplier(DType left, DType right) {
  const Isa isa = active_isa();
  if (isa == Isa::kAvx2) return avx2::fma_multiplier(right);
  if (!takes_as_pairs(left) || !takes_as_pairs(right)) return avx512::fma_multiplier(right);
#ifdef TILEWRIGHT_AMX_EMULATOR
  if (isa == Isa::kAmxEmulated) return amx_emulated::tile_multiplier(right);
#endif
  return isa == Isa::kAmx ? amx::tile_multiplier(right) : avx512_bf16::dot_multiplier(right);
}

const Multiplier& select_multiplier(DType left, Quads right, int64_t rows, int64_t span) {
  const Isa isa = active_isa();
  if (isa == Isa::kAvx2) return avx2::quad_multiplier(right);
  if (right == Quads::kE4M3) {
    return takes_as_pairs(left) ? avx512_bf16::quad_dot_multiplier()
                                : avx512::quad_multiplier(right);
  }
  // Tiles pay once there are more rows than registers hold, over spans of whole tiles.
  const Multiplier& in_registers = avx512::quad_multiplier(right);
  if (rows <= in_registers.tile_rows || span % kCacheLine != 0 || line_depth(right) != 4) {
    return in_registers;
  }
#ifdef TILEWRIGHT_AMX_EMULATOR
  if (isa == Isa::kAmxEmulated) return amx_emulated::quad_tile_multiplier();
#endif
  return isa == Isa::kAmx ? amx::quad_tile_multiplier() : in_registers;
}

QuadWidener select_widener(DType left, Quads right) {
  return takes_as_pairs(left) ? avx512_bf16::quad_widener(right) : nullptr;
}

}  // namespace tilewright::cpu
