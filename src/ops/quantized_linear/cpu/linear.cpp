#include "cpu/dispatch.h"
#include "ops/quantized_linear/params.h"
namespace tilewright::cpu::TILEWRIGHT_LEVEL {
template <>
void run(const QuantizedLinearParams&) {
  throw Error("no CPU kernel");
}
template <>
void run(const DequantizeWeightParams&) {
  throw Error("no CPU kernel");
}
template <>
void run(const RepackWeightParams&) {
  throw Error("no CPU kernel");
}
}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
