#include "cpu/multiply/multiplier.h"

#include "cpu/multiply/catalog.h"
#include "formats/fp8.h"
#include "tilewright/runtime.h"

namespace tilewright::cpu {

const Multiplier& select_multiplier(DType left, DType right) {
  const Isa isa = active_isa();
  if (isa == Isa::kAvx2) return avx2::fma_multiplier(right);
  // The bf16 instructions serve only operands that bf16 holds exactly.
  const auto exact = [](DType dtype) { return dtype == DType::kBFloat16 || is_float8(dtype); };
  if (isa == Isa::kAvx512 || !exact(left) || !exact(right)) return avx512::fma_multiplier(right);
#ifdef TILEWRIGHT_AMX_EMULATOR
  if (isa == Isa::kAmxEmulated) return amx_emulated::tile_multiplier(right);
#endif
  return isa == Isa::kAmx ? amx::tile_multiplier(right) : avx512_bf16::dot_multiplier(right);
}

}  // namespace tilewright::cpu
