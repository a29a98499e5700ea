// From a tile's sums to its results. Sums lie by channel and results by token, so they cross
// through shared memory, where the blocks that split a tile also find each other's.
#pragma once

#include "cuda/cluster.cuh"
#include "ops/quantized_linear/cuda/product/feed.cuh"
#include "ops/quantized_linear/cuda/product/results.cuh"

namespace tilewright::cuda {

TILEWRIGHT_DEVICE void sync_consumers() { sync_at<kConsumerThreads>(kConsumerBarrier); }

template <class Operand, class Sum, int kTokens>
class TileFinisher {
 public:
  TILEWRIGHT_DEVICE TileFinisher(const ProductCall& call, const Tile& tile,
                                 const TileTerms<kTokens>& terms, int consumer_warp)
      : call_(call), tile_(tile), terms_(terms), warp_(consumer_warp) {}

  /// `chunks` counts those that the block has finished. They take turns in two buffers.
  TILEWRIGHT_DEVICE void finish(const Sum (&sums)[kTokens / 2], const LaneChannels& own,
                                unsigned& chunks) const {
    const int part = warp_ / kGroupWarps;
    const int skipped = tile_.first_channel(part) % kPartChannels;
    // Channels before the first that counts wrap round, to columns that nothing reads.
    const int columns[2] = {
        part * kPartChannels + ((own.channels[0] - skipped) & (kPartChannels - 1)),
        part * kPartChannels + ((own.channels[1] - skipped) & (kPartChannels - 1))};
    auto* const buffers = &dynamic_shared<ResultChunk>(call_.memory.chunks);
    if (call_.memory.chunks == call_.memory.x) sync_consumers();
    if (call_.schedule.splits.value() > 1) {
      auto* const all = reinterpret_cast<SumChunk<Sum>*>(buffers);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) store_sums(all[chunk], sums, chunk, columns);
      return finish_shares(all[0]);
    }
    if (call_.rounds_first && tile_.outputs == kTileChannels) {
      return round_and_copy(buffers, sums, columns, own.are_in_order, chunks);
    }

    const Writer writer(call_, tile_, terms_);
#pragma unroll 1
    for (int first = 0; first < tile_.tokens; first += kChunkTokens) {
      auto& buffer = reinterpret_cast<SumChunk<Sum>&>(buffers[chunks++ % 2]);
      store_chosen<0, kChunks>(buffer, sums, first / kChunkTokens, columns);
      sync_consumers();
      const auto sums_at = [&](int token, int column) {
        return reinterpret_cast<const Sums&>(buffer[token - first][column]);
      };
      if (writer.is_plain()) {
        writer.template write_plain<kChunkTokens / kConsumerWarps>(first + warp_, sums_at);
        continue;
      }
#pragma unroll 1
      for (int row = writer.token_of(warp_); row < kChunkTokens;
           row += kConsumerWarps * writer.tokens_together()) {
        writer.write(first + row, sums_at);
      }
    }
  }

 private:
  static constexpr int kChunks = kTokens / kChunkTokens;
  using Writer = ResultWriter<Operand, Sum, kTokens>;
  using Sums = LaneSums<Sum>;

  TILEWRIGHT_DEVICE static void store_sums(SumChunk<Sum>& buffer, const Sum (&sums)[kTokens / 2],
                                           int chunk, const int (&columns)[2]) {
#pragma unroll
    for (int i = 0; i < kChunkTokens / 2; ++i) {
      buffer[i / 4 * 8 + 2 * fragment_pair() + i % 2][columns[i / 2 % 2]] =
          sums[chunk * kChunkTokens / 2 + i];
    }
  }

  /// Registers have no addresses, so a search finds the code that names the chunk's.
  template <int kFirst, int kCount>
  TILEWRIGHT_DEVICE static void store_chosen(SumChunk<Sum>& buffer, const Sum (&sums)[kTokens / 2],
                                             int chunk, const int (&columns)[2]) {
    if constexpr (kCount == 1) {
      store_sums(buffer, sums, kFirst, columns);
      asm volatile("// %0" ::"n"(kFirst));  // Or the branches would merge, and select each value.
    } else if (chunk < kFirst + kCount / 2) {
      store_chosen<kFirst, kCount / 2>(buffer, sums, chunk, columns);
    } else {
      store_chosen<kFirst + kCount / 2, kCount / 2>(buffer, sums, chunk, columns);
    }
  }

  /// Results are rounded before they cross, so what is left is a copy.
  TILEWRIGHT_DEVICE void round_and_copy(ResultChunk* buffers, const Sum (&sums)[kTokens / 2],
                                        const int (&columns)[2], bool in_order,
                                        unsigned& chunks) const {
    constexpr int kRows = std::min(kTokens, 2 * kChunkTokens);
    constexpr int kRowLanes = kTileChannels / kPerVector<std::uint16_t>;
    const bool is_bfloat = call_.epilogue.out.dtype() == DType::kBFloat16;
    const float scales[2] = {terms_.scales[columns[0]], terms_.scales[columns[1]]};
    const float biases[2] = {terms_.biases[columns[0]], terms_.biases[columns[1]]};
    const int vector = lane_index() % kRowLanes;
    std::byte* const target =
        call_.plain_out + tile_.first_output * sizeof(std::uint16_t) + vector * kVectorBytes;
#pragma unroll
    for (int first = 0; first < kTokens; first += kRows) {
      if (first >= tile_.tokens) break;
      ResultChunk& results = buffers[chunks++ % 2];
      Values<kRows / 2> values;
#pragma unroll
      for (int row = 0; row < kRows; row += 8) {
        const float2 pair =
            reinterpret_cast<const float2*>(terms_.token_scales + first + row)[fragment_pair()];
        const Values<2> token_scales = {pair.x, pair.y};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Sum sum = sums[(first + row) / 2 + i];
          values[row / 2 + i] =
              fmaf(static_cast<float>(sum) * scales[i / 2], token_scales[i % 2], biases[i / 2]);
        }
      }
      using Pairs = Chunk<unsigned, kRows / 4>;
      store_pairs(results,
                  is_bfloat ? bits_as<Pairs>(encode<BFloat16>(values))
                            : bits_as<Pairs>(encode<Float16>(values)),
                  columns, in_order);
      sync_consumers();
#pragma unroll
      for (int row = 0; row < kRows; row += kConsumerThreads / kRowLanes) {
        const int own = row + (warp_ * kWarp + lane_index()) / kRowLanes;
        const uint4 bits = reinterpret_cast<const uint4*>(results[own])[vector];
        auto* const place = reinterpret_cast<uint4*>(
            target + int64_t{terms_.token_rows[first + own]} * call_.out_stride);
        if (first + own < tile_.tokens) *place = bits;
      }
    }
  }

  /// Word 2b + h has channel h of two tokens of the eight from 8b on.
  template <int kWords>
  TILEWRIGHT_DEVICE void store_pairs(ResultChunk& results, const Chunk<unsigned, kWords>& pairs,
                                     const int (&columns)[2], bool in_order) const {
    if (in_order) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        const int row = 4 * word + lane_index() / 16 * 8 + lane_index() % 8;
        store_transposed(reinterpret_cast<uint4*>(results[row])[2 * warp_ + lane_index() / 8 % 2],
                         {pairs.words[word], pairs.words[word + 1], pairs.words[word + 2],
                          pairs.words[word + 3]});
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      results[i / 4 * 8 + 2 * fragment_pair() + i % 2][columns[i / 2 % 2]] =
          half_of(pairs.words[i / 2], i % 2);
    }
  }

  /// Each block of the cluster takes some tokens, and adds up their sums in the blocks' order.
  TILEWRIGHT_DEVICE void finish_shares(const SumChunk<Sum>& buffer) const {
    const int splits = cluster_blocks();
    const Writer writer(call_, tile_, terms_);
    const auto sums_at = [&](int token, int column) {
      Sums total{};
      for_each_copy(const_cast<Sums&>(reinterpret_cast<const Sums&>((&buffer[0])[token][column])),
                    [&](int /*block*/, const Sums& share) {
#pragma unroll
                      for (int i = 0; i < kLaneResults; ++i) total.values[i] += share.values[i];
                    });
      return total;
    };
    meet_cluster();
#pragma unroll 1
    for (int token = cluster_block() + writer.token_of(warp_) * splits; token < tile_.tokens;
         token += kConsumerWarps * writer.tokens_together() * splits) {
      writer.is_plain() ? writer.template write_plain<1>(token, sums_at)
                        : writer.write(token, sums_at);
    }
  }

  const ProductCall& call_;
  Tile tile_;
  const TileTerms<kTokens>& terms_;
  int warp_;
};

}  // namespace tilewright::cuda
