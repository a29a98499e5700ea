#include "cuda/chunk.cuh"
#include "cuda/elementwise.cuh"
#include "ops/probe/params.h"

namespace tilewright::cuda {
namespace {

struct ReadVectors {
  static constexpr int kLoads = 8;  // By each thread, and all in flight together.
  static constexpr int64_t kRowBytes = int64_t{kLoads} * kElementwiseThreads * kVectorBytes;
  const uint4* vectors;
  unsigned* never;  // Null, but the compiler cannot know, and so keeps the loads.

  TILEWRIGHT_DEVICE void operator()(int64_t row, int64_t thread) const {
    unsigned sum = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 words = vectors[(row * kLoads + i) * kElementwiseThreads + thread];
      sum += words.x ^ words.y ^ words.z ^ words.w;
    }
    if (reinterpret_cast<std::uintptr_t>(never) > sum) *never = sum;
  }
};

void launch(const ProbeReadParams& params, cudaStream_t stream) {
  if (reinterpret_cast<std::uintptr_t>(params.memory) % kVectorBytes != 0) {
    throw ValueError("`memory` must start at a multiple of 16 bytes");
  }
  for_each_piece(params.bytes / ReadVectors::kRowBytes, kElementwiseThreads, stream,
                 ReadVectors{reinterpret_cast<const uint4*>(params.memory), nullptr});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(probe_read, ProbeReadParams, launch)

}  // namespace tilewright::cuda
