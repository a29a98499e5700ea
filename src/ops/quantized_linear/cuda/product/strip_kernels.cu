// Weights in strips. A stage is four strips by 64 of their rows, which are too short for the
// swizzle that the tensor cores read, so they pass through registers.
#include "ops/quantized_linear/cuda/product/strip_kernels.cuh"

#include "ops/quantized_linear/cuda/product/kernel.cuh"

namespace tilewright::cuda {
namespace {

template <class T>
class StripEngine : public InOrder {
 public:
  using Operand = T;
  using Sum = SumOf<T>;
  static constexpr int kSlabs = 1;

  TILEWRIGHT_DEVICE StripEngine(const ProductCall& call, int warp)
      : is_transposed_(sizeof(T) == 2 && call.weight.view.format == kColumnStrips) {
    const int matrix = lane_index() / 8;
    const int row = lane_index() % 8;
    first_ = is_transposed_ ? place_of(warp, matrix / 2 * 8 + row, matrix % 2)
                            : place_of(0, warp * kWarpChannels + matrix % 2 * 8 + row, matrix / 2);
  }

  template <int kTokens>
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens>& feed, const Tile& tile,
                                  Sum (&sums)[kTokens / 2]) const {
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      feed.wait_for_stage();
      const int first = feed.stage().at[kCodes] + first_;
      Fragments fragments;
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step) {
        const uint4 matrices =
            is_transposed_ ? load_transposed(shared_at<uint4>(first + place_of(0, 16 * step, 0)))
                           : load_matrices(shared_at<uint4>(first + place_of(step, 0, 0)));
        memcpy(fragments + 4 * step, &matrices, sizeof(matrices));
      }
      feed.take_x();
      feed.multiply(sums, fragments, 0);
      feed.leave_stage().arrive();
      wait_for_products<0>();
      pin(sums);
      feed.release_x();
    }
  }

 private:
  TILEWRIGHT_DEVICE static int place_of(int strip, int row, int vector) {
    return (strip * kPartChannels + row) * kStripBytes + vector * kVectorBytes;
  }

  bool is_transposed_;
  int first_;  // The row that this lane names in the first step.
};

template <class T>
ProductKernels all_sizes() {
  return kernels_of<StripEngine<T>, 16, 64, 128, 256>();
}

}  // namespace

ProductKernels strip_kernels(DType operand) {
  if (operand == DType::kInt8) return all_sizes<std::int8_t>();
  return operand == DType::kBFloat16 ? all_sizes<BFloat16>() : all_sizes<Float16>();
}

}  // namespace tilewright::cuda
