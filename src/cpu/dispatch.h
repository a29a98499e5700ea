// Sends a kernel's parameters to the build of that kernel for the active CPU level.
//
// A kernel source is compiled once per vector level, into namespace `cpu::TILEWRIGHT_LEVEL`, and
// specialises `run` for its parameter struct. AMX shares the avx512_bf16 builds: only its matrix
// multiplier differs (see multiply/multiplier.h).
#pragma once

#include "tilewright/runtime.h"

namespace tilewright::cpu {

namespace avx2 {
template <class Params>
void run(const Params& params);
}
namespace avx512 {
template <class Params>
void run(const Params& params);
}
namespace avx512_bf16 {
template <class Params>
void run(const Params& params);
}

template <class Params>
void dispatch(const Params& params) {
  switch (active_isa()) {
    case Isa::kAvx2:
      return avx2::run(params);
    case Isa::kAvx512:
      return avx512::run(params);
    case Isa::kAvx512Bf16:
    case Isa::kAmx:
    case Isa::kAmxEmulated:
      return avx512_bf16::run(params);
  }
}

}  // namespace tilewright::cpu
