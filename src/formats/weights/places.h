// Where checkpoint formats keep the code of each channel and input, and their scales and zeros.
#pragma once

#include "core/common.h"
#include "tilewright/quantized_linear.h"

namespace tilewright {

inline constexpr int kMarlinChannels = 64;
inline constexpr int kMarlinInputs = 16;
inline constexpr int kAqlmInputs = 8;  ///< That one code stands for.

/// A row of the codes' tensor, and a bit of that row.
struct Place {
  int64_t row;
  int64_t bit;
};

/// AWQ and Marlin fill the low half of a word with its even values, and the high half with the odd.
TILEWRIGHT_INLINE constexpr int64_t interleaved(int64_t index, int bits) {
  const int per_word = 32 / bits;
  const int64_t own = index & (per_word - 1);
  return index - own + own / 2 + own % 2 * (per_word / 2);
}

/// In Marlin's tiles, each of 32 lanes has 32 values: 4 blocks of 2 halves of 4 inputs.
TILEWRIGHT_INLINE constexpr int64_t marlin_value(int64_t channel, int64_t lane, int64_t block,
                                                 int64_t half, int64_t input) {
  return channel / kMarlinChannels * kMarlinChannels * kMarlinInputs + 32 * lane + 8 * block +
         4 * half + input;
}

/// `kMarlinSparse` counts only the inputs that it keeps. A 3-bit code of `kGptq` may go on in the
/// next row. `kPacked` and `kAqlm` have no places.
TILEWRIGHT_INLINE constexpr Place place_of(WeightFormat format, int bits, int64_t channel,
                                           int64_t input) {
  const int64_t strip = input / kMarlinInputs;
  const int64_t k = input % kMarlinInputs;
  const int64_t n = channel % kMarlinChannels;
  const auto in_tile = [&](int64_t value) { return Place{strip, bits * interleaved(value, bits)}; };
  switch (format) {
    case WeightFormat::kColumns:
      return {input, bits * channel};
    case WeightFormat::kGptq:
      return {input * bits / 32, 32 * channel + input * bits % 32};
    case WeightFormat::kAwq:
      return {input, bits * interleaved(channel, bits)};
    case WeightFormat::kWna16:
      return {channel / 16, bits * (16 * input + channel % 16)};
    case WeightFormat::kMarlin:
      return in_tile(
          marlin_value(channel, n % 8 * 4 + k / 2 % 4, n / 16, n / 8 % 2, k / 8 * 2 + k % 2));
    case WeightFormat::kMarlinSparse:
      return in_tile(
          marlin_value(channel, n / 8 * 4 + k / 2 % 4, n % 4, n / 4 % 2, k / 8 * 2 + k % 2));
    case WeightFormat::kQqq:
      return in_tile(marlin_value(channel, n % 8 * 4 + k / 4, n / 16, n / 8 % 2, k % 4));
    default:
      return {channel, bits * input};
  }
}

/// QQQ without group scales has the same word, in another order: a byte for each input.
TILEWRIGHT_INLINE constexpr Place ungrouped_qqq_place_of(int64_t channel, int64_t input) {
  const Place grouped = place_of(WeightFormat::kQqq, 4, channel, input);
  return {grouped.row, grouped.bit / 32 * 32 + input % 4 * 8 + (1 - channel / 8 % 2) * 4};
}

/// The 16 bits that say which 8 of 16 inputs a channel of `kMarlinSparse` keeps: two bits each, for
/// its position among four. `input` counts all inputs.
TILEWRIGHT_INLINE constexpr Place sparse_positions_of(int64_t channel, int64_t input) {
  const int64_t column = channel / 64 * 128 + channel / 2 % 2 * 64 + channel / 8 % 8 * 8 +
                         channel % 2 * 4 + input / 16 % 2 * 2 + channel / 4 % 2;
  return {input / 32, 16 * column};
}

/// How a row of scales or zeros is permuted.
enum class ChannelOrder : std::uint8_t { kNatural, kMarlinGrouped, kMarlinSingle, kMarlinSparse };

TILEWRIGHT_INLINE constexpr int64_t position_in(ChannelOrder order, int64_t channel) {
  switch (order) {
    case ChannelOrder::kMarlinGrouped:
      return (channel & ~63) | (channel & 7) << 3 | (channel >> 3 & 7);
    case ChannelOrder::kMarlinSingle:
      return (channel & ~30) | (channel & 6) << 2 | (channel >> 2 & 6);
    case ChannelOrder::kMarlinSparse:
      return (channel & ~7) | (channel & 3) << 1 | (channel >> 2 & 1);
    default:
      return channel;
  }
}

}  // namespace tilewright
