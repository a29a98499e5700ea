// Turns the codes that a `DirectLayout` has read into 16-bit weights, in place.
#pragma once

#include "ops/quantized_linear/cuda/product/feed.cuh"
#include "ops/quantized_linear/cuda/weights/packed.cuh"
#include "ops/quantized_linear/cuda/weights/scaling.cuh"

namespace tilewright::cuda {

/// (word & mask) ^ flips, as one instruction although it has two constants.
TILEWRIGHT_DEVICE unsigned masked(unsigned word, unsigned mask, unsigned flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

/// In 16-bit arithmetic, two weights to an instruction. A channel's four lanes look up the groups
/// of four periods at a time, and take turns to share them.
template <class T, WeightCode kCode, int kPeriod>
class NibbleConverter {
 public:
  TILEWRIGHT_DEVICE NibbleConverter(const StagedWeight& /*weight*/, const StagedScaling<2>& scaling)
      : scaling_(scaling) {}

  TILEWRIGHT_DEVICE void begin_stage(const StagedPart& part, int input) {
    int groups[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      groups[i] = scaling_.group_of(part, input + (4 * i + fragment_pair()) % kPeriods * kPeriod);
    }
    scales_ = scaling_.rounded_scales<T>(part, groups);
    if constexpr (kHasZeros) {
      int zeros[2 * kRounds];
      scaling_.zeros<false>(part, groups, zeros);
      offsets_ = scaling_.has_offsets() ? encode<T>(scaling_.offsets(part, groups)) : Pairs{};
      // bf16 counts in ones only up to 256, so the offset takes what a zero has above 128.
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const unsigned both = zeros[2 * i] + (zeros[2 * i + 1] << 16);
        const unsigned kept = kIsBFloat ? __vminu2(both, kMiddleCode * 0x10001) : both;
        zeros_.words[i] = kAligner + kept;
        if constexpr (kIsBFloat) {
          const Pair rest =
              __hsub2(bits_as<Pair>(unsigned{kAligner}), bits_as<Pair>(kAligner + both - kept));
          offsets_.words[i] = bits_as<unsigned>(
              __hfma2(rest, bits_as<Pair>(scales_.words[i]), bits_as<Pair>(offsets_.words[i])));
        }
      }
    }
  }

  /// `batch` counts in the stage.
  TILEWRIGHT_DEVICE void convert(Fragments& fragments, int batch) {
    constexpr int kRegisters = std::min(kPeriod / 4, 4 * kBatchSteps);
#pragma unroll
    for (int first = 0; first < 4 * kBatchSteps; first += kRegisters) {
      const int period = (batch * kWarpInputs + 4 * first) / kPeriod;
      const auto share = [&](const Pairs& pairs) {
        return __shfl_sync(kAllLanes, pairs.words[period / 4], period % 4, 4);
      };
      if (kPeriod < kPieceInputs || batch % 2 == 0) {
        scale_ = share(scales_);
        if constexpr (kHasZeros) {
          zero_ = share(zeros_);
          offset_ = share(offsets_);
        }
      }
#pragma unroll
      for (int i = first; i < first + kRegisters; ++i) {
        const Pair steps = value_of(fragments[i], twice(zero_, i % 2));
        const Pair scale = twice(scale_, i % 2);
        fragments[i] = bits_as<unsigned>(kHasZeros ? __hfma2(steps, scale, twice(offset_, i % 2))
                                                   : __hmul2(steps, scale));
      }
    }
  }

 private:
  static constexpr int kPeriods = 2 * kPieceInputs / kPeriod;  // In a stage.
  static constexpr int kRounds = ceil_div(kPeriods, 4);
  static constexpr bool kHasZeros = kCode == WeightCode::kUInt4;

  using Pair = PairOf<T>;
  using Pairs = Chunk<T, 2 * kRounds>;
  static constexpr bool kIsBFloat = std::is_same_v<T, BFloat16>;
  static constexpr unsigned kAligner = kAlignerOf<T>;

  TILEWRIGHT_DEVICE static Pair twice(unsigned word, int half) {
    const auto pair = bits_as<Pair>(word);
    if constexpr (kIsBFloat) {
      return half == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair);
    } else {
      return half == 0 ? __low2half2(pair) : __high2half2(pair);
    }
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): it is one register.
  TILEWRIGHT_DEVICE static Pair value_of(unsigned nibbles, Pair zero) {
    if constexpr (kCode == WeightCode::kUInt4) {
      // NOLINTNEXTLINE(performance-unnecessary-value-param)
      return __hsub2(bits_as<Pair>(masked(nibbles, kNibblePair, kAligner)), zero);
    } else {
      // e2m1's bits, at the low end of the exponent, are its value but for the bias.
      nibbles &= kNibblePair;
      const unsigned tiny =
          kIsBFloat ? nibbles * 0x1040 & 0x81C081C0 : (nibbles << 12 | nibbles << 9) & 0x8E008E00;
      return __hmul2(bits_as<Pair>(tiny), bits_as<Pair>(kIsBFloat ? 0x7E807E80U : 0x74007400U));
    }
  }

  StagedScaling<2> scaling_;
  // Each word has the lane's two channels.
  Pairs scales_{};
  Pairs zeros_{};
  Pairs offsets_{};
  unsigned scale_ = 0;
  unsigned zero_ = 0;
  unsigned offset_ = 0;
};

/// Through f16, which holds every code exactly, with scales in f32.
template <class T, WeightCode kCode>
class ByteConverter {
 public:
  TILEWRIGHT_DEVICE ByteConverter(const StagedWeight& weight, const StagedScaling<2>& scaling)
      : scaling_(scaling),
        flips_(weight.view.code == WeightCode::kInt8 ? kSigns : 0),
        is_bare_(!weight.view.scales && !weight.view.offsets && !weight.view.zeros &&
                 (kIsFloat8 || weight.view.zero == kMiddleCode)) {}

  TILEWRIGHT_DEVICE void begin_stage(const StagedPart& part, int input) {
    if (is_bare_) return;
    const int groups[1] = {scaling_.group_of(part, input)};
    scales_ = scaling_.scales(part, groups);
    if constexpr (!kIsFloat8) {
      scaling_.zeros<false>(part, groups, zeros_);
      offsets_ = scaling_.offsets(part, groups);
    }
  }

  TILEWRIGHT_DEVICE void convert(Fragments& fragments, int /*batch*/) const {
    if (is_bare_) {
#pragma unroll
      for (unsigned& each : fragments) each = bare(each);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatchSteps; ++i) {
      const int h = i % 2;
      const float2 steps = decode_pair<Float16>(as_halves(fragments[i], zeros_[h]));
      fragments[i] = encode_pair<T>(fmaf(steps.x, scales_[h], offsets_[h]),
                                    fmaf(steps.y, scales_[h], offsets_[h]));
    }
  }

 private:
  static constexpr bool kIsFloat8 = kCode == WeightCode::kE4M3;
  static constexpr unsigned kSigns = 0x00800080;

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned as_halves(unsigned bytes, int zero) const {
    if constexpr (kIsFloat8) return widen_pair<Float16, Float8E4M3>(bytes);
    constexpr unsigned kBase = kAlignerOf<Float16>;
    return bits_as<unsigned>(__hsub2(bits_as<__half2>(masked(bytes, 0x00FF00FF, kBase | flips_)),
                                     bits_as<__half2>(kBase + zero * 0x10001)));
  }

  [[nodiscard]] TILEWRIGHT_DEVICE unsigned bare(unsigned bytes) const {
    if constexpr (std::is_same_v<T, Float16>) return as_halves(bytes, kMiddleCode);
    if constexpr (kIsFloat8) return widen_pair<BFloat16, Float8E4M3>(bytes);
    // bf16 has room for seven bits beside 128. The eighth makes that 128 into 256.
    constexpr unsigned kBase = kAlignerOf<BFloat16>;
    return bits_as<unsigned>(
        __hsub2(bits_as<__nv_bfloat162>(masked(bytes, 0x007F007F, kBase)),
                bits_as<__nv_bfloat162>(masked(bytes, kSigns, kBase | (flips_ ^ kSigns)))));
  }

  StagedScaling<2> scaling_;
  unsigned flips_;
  // NOLINTNEXTLINE(modernize-use-default-member-init): it depends on the weight.
  bool is_bare_;
  int zeros_[2] = {};
  Values<2> scales_{};
  Values<2> offsets_{};
};

}  // namespace tilewright::cuda
