// Decodes any format. A warp takes 16 channels and 64 inputs: lane l has channel l % 16, and the
// run of 32 inputs that l / 16 names.
#pragma once

#include "ops/quantized_linear/cuda/weights/blocks.cuh"
#include "ops/quantized_linear/cuda/weights/packed.cuh"
#include "ops/quantized_linear/cuda/weights/scaling.cuh"

namespace tilewright::cuda {

/// Which codes a kernel can meet.
enum class Codes : std::uint8_t { kFloat8, kPlain, kGgml, kAll };

struct Quads {
  unsigned quads[kRunQuads];

  TILEWRIGHT_DEVICE unsigned& operator[](int index) { return quads[index]; }
  TILEWRIGHT_DEVICE unsigned operator[](int index) const { return quads[index]; }
};

template <class Function>
TILEWRIGHT_DEVICE Quads quads_from(const Function& quad_at) {
  Quads result;
#pragma unroll
  for (int i = 0; i < kRunQuads; ++i) result[i] = quad_at(i);
  return result;
}

template <Codes kCodesMet>
class RunDecoder {
 public:
  /// `warp` is one of the four that share a part.
  TILEWRIGHT_DEVICE RunDecoder(const StagedWeight& weight, int warp)
      : weight_(weight),
        channel_(warp * kWarpChannels + lane_index() % kWarpChannels),
        scaling_(weight, {channel_}) {}

  /// Within the part.
  [[nodiscard]] TILEWRIGHT_DEVICE int channel() const { return channel_; }
  TILEWRIGHT_DEVICE static int run_start() { return lane_index() / kWarpChannels * kRunInputs; }
  [[nodiscard]] TILEWRIGHT_DEVICE const StagedScaling<1>& scaling() const { return scaling_; }

  /// The run from `input` on. ggml's blocks also fill in the scaling of its `halves`.
  template <WeightCode kCode>
  TILEWRIGHT_DEVICE Quads ggml_codes(const StagedPart& part, int input,
                                     Scaling (&halves)[2]) const {
    using Shape = Block<kCode>;
    const unsigned own = input & (weight_.stage_inputs - 1);
    const int row = part.at[kCodes] + channel_ * weight_.windows[kCodes].pitch;
    const StagedBlock<kCode> block{{},
                                   row + static_cast<int>(own / Shape::kInputs) * Shape::kBytes};
    const auto run = Shape::decode(block, own % Shape::kInputs / kRunInputs);
    halves[0] = {run.scales[0], run.offsets[0], Shape::kZero};
    halves[1] = {run.scales[1], run.offsets[1], Shape::kZero};
    return quads_from([&](int i) { return run.quads[i]; });
  }

  /// The same for any format.
  // NOLINTNEXTLINE(readability-function-cognitive-complexity): a line for each format.
  TILEWRIGHT_DEVICE Quads codes(const StagedPart& part, int input, Scaling (&halves)[2]) const {
    using enum WeightFormat;
    const WeightView& view = weight_.view;
    const int start = part.at[kCodes];
    const unsigned own = input & (weight_.stage_inputs - 1);
    if constexpr (kCodesMet >= Codes::kGgml) {
      if (kCodesMet == Codes::kGgml || is_ggml(view.code)) {
        Quads quads;
        visit_ggml(view.code,
                   [&]<WeightCode kCode>() { quads = ggml_codes<kCode>(part, input, halves); });
        return quads;
      }
    }
    const bool bytes = kCodesMet == Codes::kFloat8 || bits_of(view.code) == 8;
    if (view.format == kRows || view.format == kPacked) {
      return bytes ? from_bytes(start, own) : from_nibbles(start, own, input);
    }
    if (view.format == kGptq) {
      if (bytes) return from_gptq<WeightCode::kUInt8>(start, own);
      if (view.code == WeightCode::kUInt4) return from_gptq<WeightCode::kUInt4>(start, own);
      return view.code == WeightCode::kUInt3 ? from_gptq<WeightCode::kUInt3>(start, own)
                                             : from_gptq<WeightCode::kUInt2>(start, own);
    }
    if (kCodesMet == Codes::kFloat8 || view.format == kMarlin) {
      return bytes ? from_places<kMarlin, 8>(start, own) : from_places<kMarlin, 4>(start, own);
    }
    if (view.format == kAwq) {
      return bytes ? from_places<kAwq, 8>(start, own) : from_places<kAwq, 4>(start, own);
    }
    if (view.format == kMarlinSparse) {
      return spread(bytes ? from_places<kMarlinSparse, 8>(start, own / 2)
                          : from_places<kMarlinSparse, 4>(start, own / 2),
                    part.at[kTable], own);
    }
    if (view.format == kWna16) return from_places<kWna16, 4>(start, own);
    if (view.format == kQqq) return from_qqq(part, input, own);
    return flipped(
        bytes ? from_places<kColumns, 8>(start, own) : from_places<kColumns, 4>(start, own),
        view.zero * kEachByte);
  }

 private:
  static constexpr unsigned kSigns = 0x80 * kEachByte;

  TILEWRIGHT_DEVICE static Quads flipped(const Quads& quads, unsigned bits) {
    return quads_from([&](int i) { return quads[i] ^ bits; });
  }

  TILEWRIGHT_DEVICE void load_vector(unsigned* words, int start, unsigned index) const {
    const uint4 vector =
        shared_at<SwizzledTile<kPartChannels, kSlabBytes>>(start).at(channel_, index % 8);
    memcpy(words, &vector, sizeof(vector));
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Quads from_bytes(int start, unsigned input) const {
    Quads quads;
    load_vector(quads.quads, start, input / kVectorBytes);
    load_vector(quads.quads + 4, start, input / kVectorBytes + 1);
    return flipped(quads, weight_.view.code == WeightCode::kInt8 ? kSigns : 0);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Quads from_nibbles(int start, unsigned own, int input) const {
    const WeightView& view = weight_.view;
    LoadedWords block;
    load_vector(block.words, start, own / kRunInputs);
    const Quads quads =
        view.format == WeightFormat::kPacked && is_reordered(input / 2, view.codes.width)
            ? quads_from([&](int i) {
                return packed_quad({block.words[i % 2 * 2], block.words[i % 2 * 2 + 1]}, i / 4,
                                   i / 2 % 2);
              })
            : quads_from([&](int i) { return quad_of_fields<4>(block, i); });
    if (view.code == WeightCode::kInt4)
      return flipped(quads, sign_bit_of(WeightCode::kInt4) * kEachByte);
    if (view.code != WeightCode::kE2M1) return quads;
    return quads_from([&](int i) { return ThreadWords::look_up<kE2M1Doubled>(quads[i]); });
  }

  template <WeightCode kCode>
  [[nodiscard]] TILEWRIGHT_DEVICE Quads from_gptq(int start, unsigned input) const {
    constexpr int kBits = bits_of(kCode);
    constexpr int kPitch = pitch_of(WeightFormat::kGptq, kBits);
    const int first = start + static_cast<int>(input / kRunInputs) * kBits * kPitch + channel_ * 4;
    LoadedWords block;
#pragma unroll
    for (int i = 0; i < kBits; ++i) block.words[i] = shared_at<unsigned>(first + i * kPitch);
    return quads_from([&](int i) { return quad_of_fields<kBits>(block, i); });
  }

  /// In these formats, a code's place is the sum of its run's and of one that is known here.
  template <int kBits, int kPitch, class PlaceOf>
  [[nodiscard]] TILEWRIGHT_DEVICE Quads gather(int start, unsigned input,
                                               const PlaceOf& place_at) const {
    const Place run = place_at(channel_ & (kPartChannels - 1), input & ~(kHalfRun - 1));
    const int first = start + static_cast<int>(run.row * kPitch + run.bit / 32 * 4);
    const auto byte_at = [&](int index) {
      const Place own = place_at(0, index);
      const int bit = static_cast<int>(own.bit - place_at(0, 0).bit);
      const auto word =
          shared_at<unsigned>(first + static_cast<int>(own.row) * kPitch + bit / 32 * 4);
      return uint2{word >> run.bit % 32 >> bit % 8, static_cast<unsigned>(bit % 32 / 8)};
    };
    const auto pair_at = [&](int index) {
      const uint2 low = byte_at(index);
      const uint2 high = byte_at(index + 1);
      return __byte_perm(low.x, high.x, low.y | (high.y + 4) << 4);
    };
    return quads_from([&](int i) {
      return __byte_perm(pair_at(4 * i), pair_at(4 * i + 2), 0x5410) &
             ((1U << kBits) - 1) * kEachByte;
    });
  }

  template <WeightFormat kFormat, int kBits>
  [[nodiscard]] TILEWRIGHT_DEVICE Quads from_places(int start, unsigned input) const {
    // A run of 2:4 has half as many codes, and the loads of the rest are never used.
    return gather<kBits, pitch_of(kFormat, kBits)>(
        start, input,
        [](unsigned channel, unsigned index) { return place_of(kFormat, kBits, channel, index); });
  }

  /// Moves the 16 codes that 2:4 keeps to their positions, among codes that mean zero.
  [[nodiscard]] TILEWRIGHT_DEVICE Quads spread(const Quads& kept, int start, unsigned input) const {
    const unsigned zeros = weight_.view.zero * kEachByte;
    return quads_from([&](int i) {
      const Place place = sparse_positions_of(channel_ & (kPartChannels - 1),
                                              (input & ~(kRunInputs - 1)) + i / 4 * kHalfRun);
      const unsigned positions =
          shared_at<std::uint16_t>(start +
                                   static_cast<int>(place.row * kPositionsPitch + place.bit / 8)) >>
          i % 4 * 4;
      // Selector 4 takes a zero, and the two that are cleared take the codes.
      const unsigned first = 4 ^ i % 2 * 2;
      const unsigned selectors =
          0x4444 ^ first << (positions & 3) * 4 ^ (first + 1) << (positions & 12);
      return permute_bytes(kept[i / 2], zeros, selectors);
    });
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Quads from_qqq(const StagedPart& part, int input,
                                                 unsigned own) const {
    constexpr WeightFormat kFormat = WeightFormat::kQqq;
    if (!weight_.view.qqq_scales) {
      const Quads nibbles =
          gather<4, pitch_of(kFormat, 4)>(part.at[kCodes], own, ungrouped_qqq_place_of);
      return quads_from([&](int i) { return nibbles[i] << 4 ^ kSigns; });
    }
    // From 1024 on an f16 counts in ones, so one rounding leaves the int8 + 128 in its low byte.
    const Quads nibbles = from_places<kFormat, 4>(part.at[kCodes], own);
    const auto scale = bits_as<__half2>(scaling_.qqq_scale(part, scaling_.group_of(part, input)));
    const auto expand = [&](unsigned quad, unsigned selectors) {
      const auto codes = bits_as<__half2>(__byte_perm(quad, 0x64, selectors));
      const __half2 sum =
          __hfma2(__hsub2(codes, __float2half2_rn(1024 + 8)), scale, __float2half2_rn(1024 + 128));
      return bits_as<unsigned>(
          __hmin2(__hmax2(sum, __float2half2_rn(1024)), __float2half2_rn(1024 + 255)));
    };
    return quads_from([&](int i) {
      return __byte_perm(expand(nibbles[i], 0x4140), expand(nibbles[i], 0x4342), 0x6420);
    });
  }

  const StagedWeight& weight_;
  // NOLINTNEXTLINE(modernize-use-default-member-init): it depends on the warp.
  int channel_;
  StagedScaling<1> scaling_;
};

}  // namespace tilewright::cuda
