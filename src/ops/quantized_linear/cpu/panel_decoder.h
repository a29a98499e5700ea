// Turns panels of a quantised matrix into panels of bf16 or f32, a block of inputs at a time.
#pragma once

#include "core/workspace.h"
#include "ops/quantized_linear/cpu/weight_reader.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

class PanelDecoder {
 public:
  /// A matrix that `scales_after_sum` comes out as code - zero, which is exact. `global_scale` is
  /// always left out.
  PanelDecoder(const WeightReader& reader, DType dtype, int64_t max_inputs, int workers,
               int64_t slots, Scratch& scratch);

  /// Writes `inputs` of a panel, and finite values as far as a multiple of 4.
  /// `rows` and the result are as for `WeightReader::unpack`.
  Unpacked decode(std::byte* target, const OpenPanel& panel, Range inputs, int64_t rows,
                  int64_t slot, int worker) const;

 private:
  void look_up_codebooks(std::byte* target, const OpenPanel& panel, Range inputs, int worker) const;

  const WeightReader& reader_;
  DType dtype_;
  MxWidener mx_widener_;
  int64_t table_size_;  // Groups for each slot.
  PerWorker<std::byte> scratch_;
  PerWorker<SpanWeights> tables_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
