// The layouts from which a lane can read its own part of an operand, with no exchange.
//
// Register 4s + 2d + h of a batch is for the lane's channel h, and inputs 16s + 8d + 2t and the
// next, where t is `fragment_pair()`. A layout fills it with those two codes: at bits 0 and 16, or
// bytes that are `kAdjacent` at bits 0 and 8. The other bits are of no meaning. Which channels a
// lane has is free, and is chosen to avoid bank conflicts. `input` is the batch's first, counted in
// its stage.
#pragma once

#include "ops/quantized_linear/cuda/product/feed.cuh"

namespace tilewright::cuda {

/// Sets each register to `value_at(s, d, h)`.
template <class ValueAt>
TILEWRIGHT_DEVICE void fill(Fragments& fragments, const ValueAt& value_at) {
#pragma unroll
  for (int i = 0; i < 4 * kBatchSteps; ++i) fragments[i] = value_at(i / 4, i / 2 % 2, i % 2);
}

/// Two codes that are next to each other in shared memory.
template <int kBits, bool kAdjacent>
TILEWRIGHT_DEVICE unsigned pair_at(int address) {
  if constexpr (kBits == 4) return shared_at<std::uint8_t>(address) * 0x1001U;
  const unsigned bytes = shared_at<std::uint16_t>(address);
  return kAdjacent ? bytes : __byte_perm(bytes, 0, 0x4140);
}

/// Bytes `first` and `first + 2`.
template <bool kAdjacent>
TILEWRIGHT_DEVICE unsigned alternate_bytes(unsigned word, int first) {
  return kAdjacent ? __byte_perm(word, 0, 0x20 + 0x11 * first) : word >> 8 * first;
}

TILEWRIGHT_DEVICE unsigned word_of(const uint4& matrices, int index) {
  return bits_as<Chunk<unsigned, 4>>(matrices).words[index];
}

template <WeightFormat kFormat, int kBits>
struct DirectLayout;

template <int kBits>
struct DirectLayout<WeightFormat::kRows, kBits> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) { return LaneChannels::in_order(warp); }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    // The swizzle's XOR can come last, since a stage's rows of eight are aligned.
    const int own = start + channels(warp).channels[0] * kSlabBytes +
                    fragment_row() * kVectorBytes + fragment_pair() * kBits / 4;
    fill(codes, [&](int s, int d, int h) -> unsigned {
      const int byte = (2 * s + d) * kBits;
      const int vector = own ^ input * kBits / 8 ^ (byte & -kVectorBytes);
      return pair_at<kBits, kAdjacent>(vector + byte % kVectorBytes + h * 8 * kSlabBytes);
    });
  }
};

template <>
struct DirectLayout<WeightFormat::kPacked, 4> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) { return LaneChannels::in_order(warp); }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    const uint4 words = load_matrices(
        shared_at<Patch>(start).at(warp * kWarpChannels + lane_index() % kWarpChannels,
                                   (input / kRunInputs + lane_index() / kWarpChannels) & 7));
    fill(codes,
         [&](int s, int d, int h) { return word_of(words, s / 2 * 2 + h) >> (s % 2 * 8 + d * 4); });
  }
};

template <int kBits>
struct DirectLayout<WeightFormat::kGptq, kBits> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) { return LaneChannels::in_order(warp); }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    constexpr int kPitch = pitch_of(WeightFormat::kGptq, kBits);
    constexpr int kFields = 32 / kBits;
    const int first = 2 * fragment_pair();
    const int own = start + input * (kPitch / kFields) + first / kFields * kPitch +
                    channels(warp).channels[0] * 4 + first % kFields * kBits / 8;
    fill(codes, [&](int s, int d, int h) {
      return pair_at<kBits, kAdjacent>(own + (16 * s + 8 * d) / kFields * kPitch + h * 8 * 4);
    });
  }
};

/// A warp takes a quarter of the tile's lanes, with all four of their blocks.
template <int kBits>
struct DirectLayout<WeightFormat::kMarlin, kBits> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) {
    const int first = fragment_row() / 2 * 16 + 2 * warp + fragment_row() % 2;
    return {{first, first + 8}};
  }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    constexpr int kPitch = pitch_of(WeightFormat::kMarlin, kBits);
    const int lane = 8 * warp + lane_index() % 8;
    const int own =
        start + input * (kPitch / kMarlinInputs) + (4 * lane + lane_index() / 8) * kBits;
    Chunk<std::uint8_t, kBits> strips[kBatchSteps];
#pragma unroll
    for (int s = 0; s < kBatchSteps; ++s) {
      strips[s] = shared_at<Chunk<std::uint8_t, kBits>>(own + s * kPitch);
    }
    fill(codes, [&](int s, int d, int h) {
      if constexpr (kBits == 4) {
        return strips[s].words[0] >> (8 * h + 4 * d);
      } else {
        return alternate_bytes<kAdjacent>(strips[s].words[h], d);
      }
    });
  }
};

/// A warp's channels have a row, with a byte for each input of each two.
template <>
struct DirectLayout<WeightFormat::kWna16, 4> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) {
    return LaneChannels::side_by_side(warp);
  }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    constexpr int kStep = kWarpChannels / 2;
    const int own = start + warp * pitch_of(WeightFormat::kWna16, 4) +
                    (input + 2 * fragment_pair()) * kStep + fragment_row();
    fill(codes, [&](int s, int d, int h) {
      const auto byte = [&](int next) -> unsigned {
        return shared_at<std::uint8_t>(own + (16 * s + 8 * d + next) * kStep);
      };
      return (byte(0) + (byte(1) << 16)) >> 4 * h;
    });
  }
};

/// For formats with a row for each input: the 16 bits at lane / 4 of `vector`, for two inputs.
template <int kPitch, class Pick>
TILEWRIGHT_DEVICE void fill_transposed(Fragments& codes, int start, int input, int vector,
                                       const Pick& pick) {
  const int own = start + (input + lane_index()) * kPitch + vector * kVectorBytes;
  const uint4 halves[2] = {load_transposed(shared_at<uint4>(own)),
                           load_transposed(shared_at<uint4>(own + kWarp * kPitch))};
  fill(codes, [&](int s, int d, int h) { return pick(word_of(halves[s / 2], s % 2 * 2 + d), h); });
}

/// 16 bits have four channels, which two warps share.
template <>
struct DirectLayout<WeightFormat::kAwq, 4> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) {
    const int first = warp / 2 * 32 + fragment_row() / 2 * 8 + warp % 2 * 4 + fragment_row() % 2;
    return {{first, first + 2}};
  }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    fill_transposed<pitch_of(WeightFormat::kAwq, 4)>(
        codes, start, input, warp / 2,
        [&](unsigned word, int h) { return word >> (warp % 2 * 8 + 4 * h); });
  }
};

template <>
struct DirectLayout<WeightFormat::kColumns, 8> {
  TILEWRIGHT_DEVICE static LaneChannels channels(int warp) {
    return LaneChannels::side_by_side(warp);
  }

  template <bool kAdjacent>
  TILEWRIGHT_DEVICE static void load(Fragments& codes, int start, int input, int warp) {
    fill_transposed<pitch_of(WeightFormat::kColumns, 8)>(
        codes, start, input, warp,
        [](unsigned word, int h) { return alternate_bytes<kAdjacent>(word, h); });
  }
};

}  // namespace tilewright::cuda
