// Turns runs of any format into weights, without their channel scales and global scale.
#pragma once

#include "ops/quantized_linear/cuda/weights/runs.cuh"

namespace tilewright::cuda {

/// Which weights a kernel can meet. Each that it cannot saves its main loop a branch.
enum class Weights : std::uint8_t { kGgml, kRegular, kAny };

template <Weights kMet>
class RunWeights {
 public:
  TILEWRIGHT_DEVICE RunWeights(const StagedWeight& weight, int warp)
      : weight_(weight), decoder_(weight, warp) {}

  [[nodiscard]] TILEWRIGHT_DEVICE int channel() const { return decoder_.channel(); }

  /// By a whole warp, for the 64 inputs from `first` on, through each stage in order. Calls
  /// `take(index, chunk)` with each few of this lane's weights, from `first + index` on.
  /// A caller may name one of ggml's codes, if it knows it.
  template <class T, WeightCode kKnown = WeightCode::kFloat, class Take>
  TILEWRIGHT_DEVICE void decode(PartPlace place, const StagedPart& part, int first,
                                const Take& take) {
    const WeightView& view = weight_.view;
    const int start = Decoder::run_start();
    const int input = first + start;
    const auto take_own = [&](int index, const auto& weights) {
      take(start + index, encode<T>(weights));
    };
    if (kMet == Weights::kAny && view.format == WeightFormat::kAqlm)
      return from_codebooks(part, input, take_own);

    Scaling(&halves)[2] = halves_;
    Quads quads;
    if constexpr (is_ggml(kKnown)) {
      quads = decoder_.template ggml_codes<kKnown>(part, input, halves);
    } else {
      quads = decoder_.codes(part, input, halves);
    }
    if (kMet == Weights::kAny && weight_.is_irregular) {
      if (!look_up(place, input, quads, halves, take_own)) return;
    } else if (!is_self_scaled() && (first & (weight_.scaling_inputs - 1)) == 0) {
      halves[0] = staged(part, input);
      halves[1] = weight_.scaling_inputs > kHalfRun ? halves[0] : staged(part, input + kHalfRun);
    }
    if constexpr (sizeof(T) == 2) {
      constexpr bool kIsSettled = is_ggml(kKnown) && std::is_same_v<T, BFloat16>;
      if (kIsSettled ? code_bits_of(kKnown) < 8
                     : !any_lane(!fits<T>(halves[0]) || !fits<T>(halves[1]))) {
#pragma unroll
        for (int quad = 0; quad < kRunQuads; quad += 2) {
          take(start + 4 * quad, weigh_pairs<T>(quads[quad], quads[quad + 1], halves[quad / 4]));
        }
        return;
      }
    }
    const auto take_all = [&](auto float8) {
#pragma unroll
      for (int first_quad = 0; first_quad < kRunQuads; first_quad += 2) {
        take_own(4 * first_quad, generate<8>([&](int i) {
                   return weigh(quads[first_quad + i / 4], i % 4, halves[first_quad / 4], float8);
                 }));
      }
    };
    is_float8() ? take_all(std::true_type{}) : take_all(std::false_type{});
  }

 private:
  static constexpr Codes kUnlessGgml = kMet == Weights::kRegular ? Codes::kPlain : Codes::kAll;
  using Decoder = RunDecoder<kMet == Weights::kGgml ? Codes::kGgml : kUnlessGgml>;

  [[nodiscard]] TILEWRIGHT_DEVICE bool is_self_scaled() const {
    return kMet == Weights::kGgml || (kMet == Weights::kAny && is_ggml(weight_.view.code));
  }
  [[nodiscard]] TILEWRIGHT_DEVICE bool is_float8() const {
    return kMet != Weights::kGgml && weight_.view.code == WeightCode::kE4M3;
  }

  /// Whether `T` holds the codes and the zero beside its aligner, and all the scale's digits.
  template <class T>
  [[nodiscard]] TILEWRIGHT_DEVICE bool fits(const Scaling& scaling) const {
    if constexpr (std::is_same_v<T, BFloat16>) return weight_.code_bits < 8 && scaling.zero <= 128;
    constexpr float kSmallestNormal = 0x1p-14F;
    return !is_float8() && (fabsf(scaling.scale) >= kSmallestNormal || scaling.scale == 0);
  }

  /// In `T`'s own arithmetic, which takes less than half the instructions.
  template <class T>
  TILEWRIGHT_DEVICE static Chunk<T, 8> weigh_pairs(unsigned low, unsigned high,
                                                   const Scaling& scaling) {
    const auto pair = [](unsigned bits) { return bits_as<PairOf<T>>(bits); };
    const auto zero = pair(kAlignerOf<T> + scaling.zero * 0x10001);
    const auto scale = pair(encode_pair<T>(scaling.scale, scaling.scale));
    const auto offset = pair(encode_pair<T>(scaling.offset, scaling.offset));
    Chunk<T, 8> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto codes =
          pair(__byte_perm(i < 2 ? low : high, kAlignerOf<T>, i % 2 == 0 ? 0x5150 : 0x5352));
      weights.words[i] = bits_as<unsigned>(__hfma2(__hsub2(codes, zero), scale, offset));
    }
    return weights;
  }

  /// A byte in the mantissa of 2²³ counts in ones, which spares a slow conversion.
  TILEWRIGHT_DEVICE static float weigh(unsigned quad, int index, const Scaling& scaling,
                                       bool is_float8) {
    constexpr unsigned kAligner = 0x4B000000;
    const float2 pair = decode_pair<Float8E4M3>(half_of(quad, index / 2));
    const float steps = __uint_as_float(__byte_perm(quad, kAligner, 0x7440 + index)) -
                        __uint_as_float(kAligner + scaling.zero);
    const float value = index % 2 == 0 ? pair.x : pair.y;
    return fmaf(is_float8 ? value : steps, scaling.scale, scaling.offset);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Scaling staged(const StagedPart& part, int input) const {
    const StagedScaling<1>& scaling = decoder_.scaling();
    const int group[1] = {scaling.group_of(part, input)};
    int zeros[1];
    scaling.template zeros<true>(part, group, zeros);
    return {scaling.scales(part, group)[0] * weight_.view.unit, scaling.offsets(part, group)[0],
            zeros[0]};
  }

  /// Fills in `halves` if each has one group, as with sorted groups. Otherwise it takes the weights
  /// itself, and returns false.
  template <class Take>
  TILEWRIGHT_DEVICE bool look_up(PartPlace place, int input, Quads quads, Scaling (&halves)[2],
                                 const Take& take) const {
    const LookedUpScaling table(weight_, place, channel());
    const auto scaling_of = [&](int group) {
      Scaling scaling = table.at(group);
      scaling.scale *= weight_.view.unit;
      return scaling;
    };
    // The 16 lanes of a run find the groups of two inputs each.
    const int own = lane_index() % kWarpChannels;
    const int leader = lane_index() - own;
    const int groups[2] = {LookedUpScaling::group_of(weight_, place.matrix, input + 2 * own),
                           LookedUpScaling::group_of(weight_, place.matrix, input + 2 * own + 1)};
    const int first = from_lane(groups[0], lane_index() & ~7);
    if (!any_lane(groups[0] != first || groups[1] != first)) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        halves[half] = scaling_of(from_lane(first, leader + 8 * half));
      return true;
    }
#pragma unroll 1
    for (int pair = 0; pair < kRunInputs / 2; ++pair) {
      take(2 * pair, generate<2>([&](int i) {
             const int group = from_lane(groups[i], leader + pair);
             return group < 0 ? 0.0F : weigh(quads[0], i, scaling_of(group), is_float8());
           }));
      quads = quads_from(
          [&](int i) { return __funnelshift_r(quads[i], quads[(i + 1) % kRunQuads], 16); });
    }
    return false;
  }

  template <class Take>
  TILEWRIGHT_DEVICE void from_codebooks(const StagedPart& part, int input, const Take& take) const {
    using Entry = Chunk<Float16, kAqlmInputs>;
    constexpr int kEntries = kRunInputs / kAqlmInputs;
    const int own = input & (weight_.stage_inputs - 1);
    const auto codes = shared_at<Chunk<std::uint16_t, kEntries>>(
        part.at[kCodes] + channel() * weight_.windows[kCodes].pitch + own / kAqlmInputs * 2);
    const auto code_at = [&](int index) { return half_of(codes.words[index / 2], index % 2); };
    Entry entries[kEntries];
    if (weight_.lookup_bytes == 0) {
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        entries[i] = bits_as<Entry>(
            __ldg(reinterpret_cast<const uint4*>(weight_.view.table.data) + code_at(i)));
      }
#pragma unroll
      for (int i = 0; i < kEntries; ++i) take(i * kAqlmInputs, cuda::decode(entries[i]));
      return;
    }
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const auto first = cuda::decode(dynamic_shared<Entry>(code_at(i) % 256 * kVectorBytes));
      const auto second =
          cuda::decode(dynamic_shared<Entry>(kAqlmBookBytes + code_at(i) / 256 * kVectorBytes));
      take(i * kAqlmInputs, generate<kAqlmInputs>([&](int j) { return first[j] + second[j]; }));
    }
  }

  const StagedWeight& weight_;
  Decoder decoder_;
  Scaling halves_[2];
};

}  // namespace tilewright::cuda
