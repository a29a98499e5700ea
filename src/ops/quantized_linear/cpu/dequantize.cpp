#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "cpu/transpose.h"
#include "ops/quantized_linear/cpu/panel_decoder.h"
#include "ops/quantized_linear/params.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kWeightsPerWorker = 16384;

using FloatPanel = float[kUnitInputs][kPanelWidth];

void write_out(const Tensor& out, const FloatPanel& weights, Range channels, Range inputs) {
  const auto at = [&](int64_t channel, int64_t input) {
    return static_cast<std::byte*>(out.data) +
           size_of(out.dtype) * ((channels.begin + channel) * out.stride(0) +
                                 (inputs.begin + input) * out.stride(1));
  };
  if (out.stride(1) != 1 && out.size(1) > 1) {
    for (int64_t input = 0; input < inputs.size(); ++input)
      narrow(at(0, input), out.dtype, weights[input], channels.size());
    return;
  }
  for (int64_t input = 0; input < inputs.size(); input += kPanelWidth) {
    ChannelRows lines;
    for (int i = 0; i < kPanelWidth; ++i)
      lines[i] = reinterpret_cast<const std::byte*>(weights[input + i]);
    float rows[kPanelWidth][kPanelWidth];
    transpose_slice<std::uint32_t>(reinterpret_cast<std::byte*>(rows), lines, 0);
    for (int64_t channel = 0; channel < channels.size(); ++channel) {
      narrow(at(channel, input), out.dtype, rows[channel],
             std::min(kPanelWidth, inputs.size() - input));
    }
  }
}

}  // namespace

template <>
void run(const DequantizeWeightParams& params) {
  const WeightView& weight = params.weight;
  const WeightReader reader(weight);
  const int workers = workers_for(weight.channels * weight.depth, kWeightsPerWorker);
  const int64_t panels = ceil_div(weight.channels, kPanelWidth);
  const float global_scale = weight.global_scale.value_or(0, 1.0F);
  Workspace workspace;
  const PanelDecoder decoder(reader, DType::kFloat32, kUnitInputs, workers, 1, workspace);
  parallel_for(panels, workers, Schedule::kAffine, [&](int64_t panel, int worker) {
    OpenPanel own;
    own.open(weight, panel, std::min(panel + 1, panels - 1), {panel, panel + 1});
    float factors[kPanelWidth];
    own.groups.load_factors(factors, global_scale, reader.scales_after_sum());
    const Range channels = {panel * kPanelWidth,
                            std::min((panel + 1) * kPanelWidth, weight.channels)};
    alignas(kCacheLine) FloatPanel weights;
    for (int64_t input = 0; input < weight.depth; input += kUnitInputs) {
      const Range inputs = {input, std::min(input + kUnitInputs, weight.depth)};
      decoder.decode(reinterpret_cast<std::byte*>(weights), own, inputs, 0, 0, worker);
      for (int64_t i = 0; i < inputs.size() * kPanelWidth; i += kLanes) {
        float* const line = &weights[i / kPanelWidth][i % kPanelWidth];
        store(line, load(line) * load(factors + i % kPanelWidth));
      }
      write_out(params.out, weights, channels, inputs);
    }
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
