#include "formats/weights/codes.h"
#include "ops/quantized_linear/cpu/row_reader.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

Unpacker ggml_unpacker(WeightCode code) {
  return visit_code<WeightCode::kQ4_0>(
      code, []<WeightCode kCode>() -> Unpacker { return &unpack_rows<Block<kCode>>; });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
