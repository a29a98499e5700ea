// Products of a 16-bit x with a weight whose codes lanes can read straight into their fragments.
#pragma once

#include "ops/quantized_linear/cuda/product/converters.cuh"
#include "ops/quantized_linear/cuda/product/direct_readers.cuh"
#include "ops/quantized_linear/cuda/product/kernel.cuh"
#include "ops/quantized_linear/cuda/product/layouts.cuh"

namespace tilewright::cuda {

/// Whether there are registers to spare for the next batch's codes. Packed integers need only four.
constexpr bool loads_ahead(const DirectReader& reader, int tokens) {
  const bool is_compact =
      reader.format == WeightFormat::kPacked && reader.code == WeightCode::kUInt4;
  return tokens < 256 && (tokens >= 64 || is_compact);
}

/// For one family of `kDirectReaders`.
template <class T, int kFamily>
class DirectEngine {
 public:
  using Operand = T;
  using Sum = float;
  static constexpr int kFirstReader = kFamilyStarts[kFamily];
  static constexpr int kLastReader = kFamilyStarts[kFamily + 1] - 1;
  static constexpr int kBits = bits_of(kDirectReaders[kFirstReader].code);
  static constexpr int kStageInputs = kSlabBytes * 8 / kBits;
  static constexpr int kSlabs = kStageInputs / kWarpInputs;

  TILEWRIGHT_DEVICE DirectEngine(const ProductCall& call, int warp)
      : call_(call), scaling_(call.weight, channels(warp).channels) {}

  [[nodiscard]] TILEWRIGHT_DEVICE LaneChannels channels(int warp) const {
    LaneChannels own{};
    visit_reader(call_.reader, [&]<DirectReader kReader>() {
      own = DirectLayout<kReader.format, bits_of(kReader.code)>::channels(warp);
    });
    return own;
  }

  template <int kTokens, int kSlotSlabs>
  TILEWRIGHT_DEVICE void multiply(Feed<T, kTokens, kSlotSlabs>& feed, const Tile& tile,
                                  float (&sums)[kTokens / 2]) const {
    visit_reader(call_.reader,
                 [&]<DirectReader kReader>() { multiply_with<kReader>(feed, tile, sums); });
  }

 private:
  /// Each batch is decoded while the one before it multiplies. A turn of the loop starts with the
  /// previous stage's last batch, so that no product is running when it ends: the registers of
  /// such products would be set aside for every reader's loop at once.
  template <DirectReader kReader, int kTokens, int kSlotSlabs>
  TILEWRIGHT_DEVICE void multiply_with(Feed<T, kTokens, kSlotSlabs>& feed, const Tile& tile,
                                       float (&sums)[kTokens / 2]) const {
    constexpr int kLast = kSlabs - 1;
    constexpr bool kLoadsAhead = loads_ahead(kReader, kTokens);
    std::conditional_t<kBits == 4, NibbleConverter<T, kReader.code, kReader.period>,
                       ByteConverter<T, kReader.code>>
        converter(call_.weight, scaling_);
    Fragments batches[kSlabs] = {};
#pragma unroll 1
    for (int stage = tile.stages.begin; stage < tile.stages.end; ++stage) {
      if (stage > tile.stages.begin) feed.multiply(sums, batches[kLast], kLast);
      feed.wait_for_stage();
      const StagedPart part = feed.stage();
      const auto load = [&](int batch) {
        DirectLayout<kReader.format, kBits>::template load<kReader.code == WeightCode::kE4M3>(
            batches[batch], part.at[kCodes], batch * kWarpInputs, feed.warp());
      };
      load(0);
      converter.begin_stage(part, stage * kStageInputs);
#pragma unroll
      for (int batch = 0; batch < kSlabs; ++batch) {
        const bool takes_x = batch % kSlotSlabs == 0;
        if (takes_x) feed.take_x();
        converter.convert(batches[batch], batch);
        if (batch < kLast) {
          if (kLoadsAhead) load(batch + 1);
          feed.multiply(sums, batches[batch], batch);
          wait_for_products<1>();
          if (!kLoadsAhead) load(batch + 1);
        } else {
          pin(batches[kLast]);
          feed.leave_stage().arrive();
          wait_for_products<0>();
        }
        if (takes_x) feed.release_previous_x();
      }
    }
    if (!tile.stages.empty()) {
      feed.multiply(sums, batches[kLast], kLast);
      wait_for_products<0>();
    }
    pin(sums);
    feed.release_x();
  }

  template <int kIndex = kFirstReader, class Function>
  TILEWRIGHT_DEVICE static void visit_reader(int index, const Function& function) {
    if constexpr (kIndex < kLastReader) {
      if (index != kIndex) return visit_reader<kIndex + 1>(index, function);
    }
    function.template operator()<kDirectReaders[kIndex]>();
  }

  const ProductCall& call_;
  StagedScaling<2> scaling_;
};

template <class T, int kFamily = 0>
ProductKernels direct_family(int family) {
  if constexpr (kFamily + 1 < kFamilies) {
    if (family != kFamily) return direct_family<T, kFamily + 1>(family);
  }
  return kernels_of<DirectEngine<T, kFamily>, 16, 32, 64, 128, 256>();
}

}  // namespace tilewright::cuda
