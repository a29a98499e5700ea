// A block copies one stage of one part to shared memory, and decodes it as the products do.
#include "ops/quantized_linear/cuda/weights/run_weights.cuh"
#include "ops/quantized_linear/params.h"

namespace tilewright::cuda {
namespace {

// A warp's weights pass through shared memory, so that stores run along the dense dimension.
constexpr int kLineValues = 4;
using Patch = float[kWarpChannels][kWarpInputs + kLineValues];

struct DequantizeCall {
  StagedWeight weight;
  Divisor stages;
  std::byte* out;
  DType dtype;
  int64_t channel_stride;
  int64_t input_stride;
};

/// The weights of the channels and inputs from `corner` on.
TILEWRIGHT_DEVICE void store_patch(const DequantizeCall& call, const Patch& patch, int2 corner) {
  const bool transposed = call.input_stride != 1;
  const int lines = (transposed ? kWarpChannels : kWarpInputs) / kLineValues;
#pragma unroll 1
  for (int index = lane_index(); index < kWarpChannels * kWarpInputs / kLineValues;
       index += kWarp) {
    const int along = (index & (lines - 1)) * kLineValues;
    const int row = transposed ? along : index / (kWarpInputs / kLineValues);
    const int column = transposed ? index / (kWarpChannels / kLineValues) : along;
    const int64_t channel = corner.x + row;
    const int64_t input = corner.y + column;
    const int64_t channels_left = call.weight.view.channels - channel;
    const int64_t inputs_left = call.weight.view.depth - input;
    if (channels_left <= 0 || inputs_left <= 0) continue;
    const auto values = transposed
                            ? generate<kLineValues>([&](int i) { return patch[row + i][column]; })
                            : decode(load_chunk<kLineValues>(&patch[row][column]));
    const int64_t element = channel * call.channel_stride + input * call.input_stride;
    store_values(call.out + element * size_of(call.dtype), call.dtype, values,
                 transposed ? channels_left : inputs_left);
  }
}

__global__ void __launch_bounds__(kGroupThreads)
    dequantize_stage(const __grid_constant__ DequantizeCall call) {
  alignas(kVectorBytes) __shared__ Patch patches[kGroupWarps];
  __shared__ StagedPart part;
  const StagedWeight& weight = call.weight;
  const int thread = static_cast<int>(threadIdx.x);
  const int first_channel = blockIdx.x / call.stages * kPartChannels;
  const int first_input = blockIdx.x % call.stages * weight.stage_inputs;
  await_inputs();
#pragma unroll 1
  for (int source = 0; source < kSources; ++source) {
    const Window& window = weight.windows[source];
    const int3 corner = window.corner({0, first_channel}, first_input);
    const auto target = static_cast<int>(
        shared_address(&dynamic_shared<std::byte>(weight.lookup_bytes + window.offset)));
    window.copy(target, corner, thread, kGroupThreads);
    if (thread == 0) part.at[source] = target + window.phase(corner);
  }
  if (thread == 0) part.first_group = first_input / weight.group_size;
  RunWeights<Weights::kAny> weights(weight, warp_index());
  const int channel =
      min(first_channel + weights.channel(), static_cast<int>(weight.view.channels) - 1);
  const float scale = weight.channel_scale(channel);
  const float factor = weight.view.global_scale.value_or(0, 1.0F);
  load_lookup(weight, thread, kGroupThreads);
  __syncthreads();

  Patch& patch = patches[warp_index()];
  const int end = min(first_input + weight.stage_inputs, weight.depth());
#pragma unroll 1
  for (int input = first_input; input < end; input += kWarpInputs) {
    weights.decode<float>(
        {0, first_channel}, part, input,
        [&]<int kCount>(int index, const Chunk<float, kCount>& chunk) {
          const Values<kCount> values = decode(chunk);
          store_chunk(
              &patch[lane_index() % kWarpChannels][index],
              encode<float>(generate<kCount>([&](int i) { return values[i] * scale * factor; })));
        });
    __syncwarp();
    store_patch(call, patch, {first_channel + warp_index() * kWarpChannels, input});
    __syncwarp();
  }
}

void launch(const DequantizeWeightParams& params, cudaStream_t stream) {
  const StagedWeight weight(params.weight, 1, false,
                            "dequantize_weight: `groups` must be below the number of groups");
  const Tensor& out = params.out;
  launch_kernel(dequantize_stage,
                {.blocks = ceil_div(out.size(0), kPartChannels) * weight.stages(),
                 .threads = kGroupThreads,
                 .shared_bytes = weight.lookup_bytes + weight.stage_bytes + kOverrunBytes},
                stream,
                DequantizeCall{weight, Divisor(weight.stages()), static_cast<std::byte*>(out.data),
                               out.dtype, out.stride(0), out.size(1) == 1 ? 1 : out.stride(1)});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(dequantize_weight, DequantizeWeightParams, launch)

}  // namespace tilewright::cuda
