// Unpacking turns 16 channels of any format into a panel of quads, which is all that the
// multipliers and the decoder into floats know.
#pragma once

#include "cpu/multiply/multiplier.h"
#include "ops/quantized_linear/cpu/prefetcher.h"
#include "ops/quantized_linear/weight.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

/// Unpacking starts at multiples of this many inputs, and may write as far as the next one.
inline constexpr int64_t kUnitInputs = 256;

/// Some inputs of one panel. Channels past the last, and inputs past the last, get any codes.
struct Unpacking {
  const WeightView& weight;
  int64_t panel;
  Range inputs;
  std::byte* quads;
  SpanWeights* spans;  ///< For ggml's blocks: one for each of their groups.
  Prefetcher ahead;
};

using Unpacker = void (*)(const Unpacking& job);

/// For `kRows` and `kGptq`, which keep a stream of bits for each channel.
Unpacker stream_unpacker(const WeightView& weight);
/// For `kRows` of uint4, in floats that each hold the value of a byte.
void unpack_bytes_in_floats(const Unpacking& job);
/// For `kRowStrips` of int8.
void unpack_strips(const Unpacking& job);
Unpacker ggml_unpacker(WeightCode code);
/// For the formats whose words mix channels.
Unpacker tile_unpacker(const WeightView& weight);

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
