// Unpacking turns 16 channels of any format into a panel of quads, which is all that the
// multipliers and the decoder into floats know.
#pragma once

#include "cpu/multiply/multiplier.h"
#include "ops/quantized_linear/weight.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Unpacking starts at multiples of this many inputs, and may write as far as the next one.
inline constexpr int64_t kUnitInputs = 256;

/// Some inputs of one panel. Channels past the last, and inputs past the last, get any codes.
struct Unpacking {
  const WeightView& weight;
  int64_t panel;
  int64_t next_panel;  ///< To prefetch.
  Range inputs;
  std::byte* quads;
  SpanWeights* spans;  ///< For ggml's blocks: one for each of their groups.
};

using Unpacker = void (*)(const Unpacking& job);

/// For `kRows` and `kGptq`, which keep a stream of bits for each channel.
Unpacker stream_unpacker(const WeightView& weight);
Unpacker ggml_unpacker(WeightCode code);
/// For the formats whose words mix channels.
Unpacker tile_unpacker(const WeightView& weight);

/// For formats whose rows run across channels: the bytes from the start of `job` to that of the
/// next one with this panel's slot.
TILEWRIGHT_INLINE int64_t distance_to_next(const Unpacking& job, WeightFormat format, int bits,
                                           int inputs_per_code = 1) {
  const auto offset = [&](int64_t panel, int64_t input) {
    const Place place = place_of(format, bits, panel * kPanelWidth, input / inputs_per_code);
    return place.row * job.weight.codes.stride + place.bit / 8;
  };
  const bool more = job.inputs.end < job.weight.depth;
  return (more ? offset(job.panel, job.inputs.end) : offset(job.next_panel, 0)) -
         offset(job.panel, job.inputs.begin);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
