// A thread gathers the codes of one word of the result. Neighbours' reads meet in L1.
#include "cuda/elementwise.cuh"
#include "cuda/guard.cuh"
#include "ops/quantized_linear/cuda/weights/packed.cuh"
#include "ops/quantized_linear/params.h"

namespace tilewright::cuda {
namespace {

using enum WeightFormat;

struct Entry {
  unsigned channel;
  unsigned input;
};

/// A block takes 32 channels by 8 words of each, whichever way the rows of the result run.
constexpr int kTileChannels = 32;
constexpr int kTileWords = 8;

template <WeightFormat kFrom, int kBits>
struct RepackCodes {
  static constexpr int kFields = 32 / kBits;
  RepackWeightParams params;
  Guard in_row{"repack_weight: `order` must stay within the inputs of `codes`"};

  TILEWRIGHT_DEVICE void operator()(int64_t tile_row, int64_t piece) const {
    const WeightFormat to = params.out_format;
    const auto own = static_cast<unsigned>(piece % (kTileChannels * kTileWords));
    const auto tile = static_cast<unsigned>(piece / (kTileChannels * kTileWords));
    const bool by_rows = to == kRows || to == kPacked;
    const unsigned channel =
        tile_row * kTileChannels + (by_rows ? own / kTileWords : own % kTileChannels);
    const unsigned word = tile * kTileWords + (by_rows ? own % kTileWords : own / kTileChannels);
    if (channel >= params.weight.channels) return;
    if (by_rows) {
      const int64_t left = params.out.width - 4 * word;
      if (left <= 0) return;
      const bool reordered =
          kBits == 4 && to == kPacked && is_reordered(4 * word, params.out.width);
      const unsigned bits = gather([&](unsigned field) {
        const unsigned index = word * kFields + field;
        return Entry{
            channel,
            reordered ? index / kRunInputs * kRunInputs + packed_input(index % kRunInputs) : index};
      });
      store_chunk(params.out.row(channel) + 4 * word, Chunk<std::byte, 4>{bits}, left);
    } else if (32 * word < params.weight.depth * kBits) {
      to == kGptq ? store_gptq(channel, word) : store_marlin(channel, word);
    }
  }

 private:
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned code_at(Entry entry) const {
    const WeightView& weight = params.weight;
    if (entry.input >= weight.depth) return 0;
    if (weight.order) {
      const int64_t input = weight.order[entry.input];
      if (!in_row.holds(Range{0, weight.depth}.contains(input), input)) return 0;
      entry.input = input;
    }
    const Place place = place_of(kFrom, kBits, entry.channel, entry.input);
    const auto bit = static_cast<unsigned>(place.bit);
    const std::byte* const byte = weight.codes.row(place.row) + bit / 8;
    auto bits = static_cast<unsigned>(*byte);
    if (kBits == 3 && bit % 8 > 5) {
      bits |= static_cast<unsigned>(byte[bit % 32 < 24 ? 1 : weight.codes.stride - 3]) << 8;
    }
    return bits >> bit % 8 & ((1U << kBits) - 1);
  }

  template <class EntryAt>
  [[nodiscard]] TILEWRIGHT_DEVICE unsigned gather(const EntryAt& entry_at) const {
    unsigned bits = 0;
#pragma unroll
    for (int field = 0; field < kFields; ++field) bits |= code_at(entry_at(field)) << field * kBits;
    return bits;
  }

  TILEWRIGHT_DEVICE void store_gptq(unsigned channel, unsigned word) const {
    // 3-bit fields straddle words.
    const unsigned first = 32 * word / kBits;
    std::uint64_t bits = 0;
#pragma unroll 4
    for (int field = 0; field < kFields + (kBits == 3 ? 2 : 0); ++field) {
      bits |= std::uint64_t{code_at({channel, first + field})} << field * kBits;
    }
    reinterpret_cast<unsigned*>(params.out.row(word))[channel] = bits >> 32 * word % kBits;
  }

  /// A strip of 16 inputs has as many words as in GPTQ, so the thread takes the one of that rank.
  TILEWRIGHT_DEVICE void store_marlin(unsigned channel, unsigned word) const {
    if constexpr (kBits % 4 == 0) {
      constexpr int kStripWords = kMarlinInputs / kFields;
      const unsigned strip = word / kStripWords;
      const unsigned index = channel * kStripWords + word % kStripWords;
      reinterpret_cast<unsigned*>(params.out.row(strip))[index] = gather([&](unsigned field) {
        const unsigned value = index * kFields + field % (kFields / 2) * 2 + field / (kFields / 2);
        const unsigned lane = value / 32 % 32;
        return Entry{value / 1024 * kMarlinChannels + value / 4 % 8 * 8 + lane / 4,
                     strip * kMarlinInputs + value / 2 % 2 * 8 + lane % 4 * 2 + value % 2};
      });
    }
  }
};

struct RepackGroups {
  RepackWeightParams params;

  TILEWRIGHT_DEVICE void operator()(int64_t group, int64_t piece) const {
    params.copy_groups(static_cast<int>(piece), {group, group + 1});
  }
};

template <WeightFormat kFrom, int... kBits>
void repack_codes(const RepackWeightParams& params, cudaStream_t stream) {
  const WeightView& weight = params.weight;
  const int bits = bits_of(weight.code);
  const int64_t tiles = ceil_div(ceil_div(weight.depth * bits, 32), kTileWords);
  const auto launch_if = [&]<int kOwn>() {
    if (weight.format != kFrom || bits != kOwn) return;
    for_each_piece(ceil_div(weight.channels, kTileChannels), tiles * kTileChannels * kTileWords,
                   stream, RepackCodes<kFrom, kOwn>{params});
  };
  (launch_if.template operator()<kBits>(), ...);
}

void launch(const RepackWeightParams& params, cudaStream_t stream) {
  repack_codes<kRows, 4, 8>(params, stream);
  repack_codes<kColumns, 8>(params, stream);
  repack_codes<kGptq, 2, 3, 4, 8>(params, stream);
  repack_codes<kAwq, 4, 8>(params, stream);
  repack_codes<kWna16, 4>(params, stream);
  repack_codes<kMarlin, 4, 8>(params, stream);
  const WeightView& weight = params.weight;
  if (!weight.scales && !weight.zeros) return;
  for_each_piece(weight.group_count, round_up(weight.channels, GroupTable::kTile), stream,
                 RepackGroups{params});
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(repack_weight, RepackWeightParams, launch)

}  // namespace tilewright::cuda
