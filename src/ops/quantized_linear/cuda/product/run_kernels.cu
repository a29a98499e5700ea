// Products of a 16-bit x with any weight.
#include "ops/quantized_linear/cuda/product/kernel.cuh"
#include "ops/quantized_linear/cuda/weights/run_weights.cuh"

namespace tilewright::cuda {
namespace {

/// Each lane decodes a run, and the warp exchanges them through a patch.
template <class T, Weights kMet>
class RunEngine : public InOrder {
 public:
  using Operand = T;
  using Sum = float;
  static constexpr int kSlabs = 2;

  TILEWRIGHT_DEVICE RunEngine(const ProductCall& call, int warp) : weights_(call.weight, warp) {}

  template <int kTokens, int kSlotSlabs>
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens, kSlotSlabs>& feed, const Tile& tile,
                                  float (&sums)[kTokens / 2]) const {
    // With few tokens there is nothing to hide the choice of a type behind, so each has a loop.
    if constexpr (kMet == Weights::kGgml && kTokens == 16) {
      visit_ggml(feed.call().weight.view.code, [&]<WeightCode kCode>() TILEWRIGHT_INLINED {
        multiply_as<kCode>(feed, tile, sums);
      });
    } else {
      multiply_as<WeightCode::kFloat>(feed, tile, sums);
    }
  }

 private:
  template <WeightCode kKnown, int kTokens, int kSlotSlabs>
  TILEWRIGHT_DEVICE void multiply_as(Feed<T, kTokens, kSlotSlabs>& feed, const Tile& tile,
                                     float (&sums)[kTokens / 2]) const {
    RunWeights<kMet> weights = weights_;
    const PartPlace place = tile.place(feed.part());
    Patch& patch = feed.patch();
    const auto store = [&]<int kCount>(unsigned index, const Chunk<T, kCount>& chunk) {
      uint4& vector = patch.at(weights.channel(), index / kPerVector<T> % 8);
      store_chunk(reinterpret_cast<T*>(&vector) + index % kPerVector<T>, chunk);
    };
    feed.template for_each<kWarpInputs>(tile, [&](const StagedPart& part, int input) {
      const unsigned batch = input / unsigned{kWarpInputs};
      __syncwarp();
      weights.template decode<T, kKnown>(place, part, input, store);
      __syncwarp();
      wait_for_products<0>();
      Fragments fragments;
      load_fragments(fragments, shared_address(&patch), feed.warp());
      if (batch % kSlotSlabs == 0) {
        feed.release_x();
        feed.take_x();
      }
      feed.multiply(sums, fragments, batch);
      // Running products would hold on to the registers of every type's loop at once.
      if (is_ggml(kKnown)) wait_for_products<0>();
    });
    wait_for_products<0>();
    pin(sums);
    feed.release_x();
  }

  RunWeights<kMet> weights_;
};

}  // namespace

ProductKernels run_kernels(DType operand, const StagedWeight& weight) {
  const bool bfloat = operand == DType::kBFloat16;
  if (is_ggml(weight.view.code)) {
    return bfloat ? kernels_of<RunEngine<BFloat16, Weights::kGgml>, 16, 64, 256>()
                  : kernels_of<RunEngine<Float16, Weights::kGgml>, 16, 64, 256>();
  }
  if (weight.is_irregular || weight.view.format == WeightFormat::kAqlm) {
    return bfloat ? kernels_of<RunEngine<BFloat16, Weights::kAny>, 16, 256>()
                  : kernels_of<RunEngine<Float16, Weights::kAny>, 16, 256>();
  }
  return bfloat ? kernels_of<RunEngine<BFloat16, Weights::kRegular>, 16, 64, 256>()
                : kernels_of<RunEngine<Float16, Weights::kRegular>, 16, 64, 256>();
}

}  // namespace tilewright::cuda
