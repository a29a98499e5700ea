// From a tile's sums to its results. Sums lie by channel and results by token, so they cross
// through shared memory, where the blocks that split a tile also find each other's.
#pragma once

#include "cuda/cluster.cuh"
#include "ops/activation/cuda/activate_chunk.cuh"
#include "ops/linear/cuda/epilogue.cuh"
#include "ops/quantized_linear/cuda/product/feed.cuh"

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
    const int splits = call_.schedule.splits.value();
    const bool is_plain = call_.is_plain && tile_.outputs == kTileChannels;
    auto* const buffers = &dynamic_shared<SumChunk<Sum>>(call_.memory.chunks);
    if (call_.memory.chunks == call_.memory.x) sync_consumers();
    if (splits > 1) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        store_sums(buffers[chunk], sums, chunk, columns);
      meet_cluster();
      return finish_shares(buffers[0], is_plain);
    }

    if (is_plain && call_.weight_sums.count() == 0 && call_.plain_residual == nullptr &&
        call_.epilogue.out.dtype() != DType::kFloat32) {
      return call_.epilogue.out.dtype() == DType::kBFloat16
                 ? finish_plainly<BFloat16>(buffers, sums, columns, chunks)
                 : finish_plainly<Float16>(buffers, sums, columns, chunks);
    }
    const ChannelTerms own_terms = channel_terms(lane_index() * kEach);
#pragma unroll 1
    for (int chunk = 0; chunk * kChunkTokens < tile_.tokens; ++chunk) {
      SumChunk<Sum>& buffer = buffers[chunks++ % 2];
      store_chosen<0, kChunks>(buffer, sums, chunk, columns);
      sync_consumers();
      if (is_plain) {
        store_plain<kChunkTokens / kConsumerWarps>(
            chunk * kChunkTokens + warp_, own_terms, [&](int turn) {
              return reinterpret_cast<const Sums&>(
                  buffer[warp_ + turn * kConsumerWarps][lane_index() * kEach]);
            });
        continue;
      }
#pragma unroll 1
      for (int row = own_token(); row < kChunkTokens; row += kConsumerWarps * tokens_together()) {
        store_any(chunk * kChunkTokens + row,
                  [&](int column) { return reinterpret_cast<const Sums&>(buffer[row][column]); });
      }
    }
  }

 private:
  static constexpr int kChunks = kTokens / kChunkTokens;
  static constexpr int kEach = kTileChannels / kWarp;  // Results in a lane.

  struct alignas(kVectorBytes) Sums {
    Sum values[kEach];
  };
  struct ChannelTerms {
    Values<kEach> scales;
    Values<kEach> biases;
    Chunk<unsigned, kEach> losses;
  };

  /// A warp finishes one token at a time, or two behind a gate, which halves their results.
  [[nodiscard]] TILEWRIGHT_DEVICE int tokens_together() const {
    return call_.epilogue.activation.gate == Gate::kNone ? 1 : 2;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE int own_token() const {
    return tokens_together() == 1 ? warp_ : 2 * warp_ + lane_index() / (kWarp / 2);
  }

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

  /// Results are rounded before they cross, so a buffer holds twice the tokens, and what is left
  /// is a copy.
  template <class T>
  TILEWRIGHT_DEVICE void finish_plainly(SumChunk<Sum>* buffers, const Sum (&sums)[kTokens / 2],
                                        const int (&columns)[2], unsigned& chunks) const {
    constexpr int kRows = std::min(kTokens, 2 * kChunkTokens);
    using Results = std::uint16_t[kRows][kTileChannels + 4];
    const float scales[2] = {terms_.scales[columns[0]], terms_.scales[columns[1]]};
    const float biases[2] = {terms_.biases[columns[0]], terms_.biases[columns[1]]};
    std::byte* const target =
        call_.plain_out + (tile_.first_output + lane_index() * kEach) * sizeof(T);
#pragma unroll
    for (int first = 0; first < kTokens; first += kRows) {
      if (first >= tile_.tokens) break;
      auto& results = reinterpret_cast<Results&>(buffers[chunks++ % 2]);
#pragma unroll
      for (int row = 0; row < kRows; row += 8) {
        const int own = row + 2 * fragment_pair();
        const auto token_scales = decode(load_chunk<2>(terms_.token_scales + first + own));
        const auto values = generate<4>([&](int i) {
          // NOLINTNEXTLINE(bugprone-integer-division): it is an index.
          return fmaf(static_cast<float>(sums[(first + row) / 2 + i]) * scales[i / 2],
                      token_scales[i % 2], biases[i / 2]);
        });
        const auto rounded = encode<T>(values);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          results[own + i % 2][columns[i / 2]] = half_of(rounded.words[i / 2], i % 2);
      }
      sync_consumers();
#pragma unroll
      for (int row = 0; row < kRows; row += kConsumerWarps) {
        const uint2 bits = reinterpret_cast<const uint2*>(results[row + warp_])[lane_index()];
        const int token = first + row + warp_;
        auto* const own =
            reinterpret_cast<uint2*>(target + int64_t{terms_.token_rows[token]} * call_.out_stride);
        if (token < tile_.tokens) *own = bits;
      }
    }
  }

  /// Each block of the cluster takes some tokens, and adds up their sums in the blocks' order.
  TILEWRIGHT_DEVICE void finish_shares(const SumChunk<Sum>& buffer, bool is_plain) const {
    const int splits = cluster_blocks();
    const ChannelTerms own_terms = channel_terms(lane_index() * kEach);
#pragma unroll 1
    for (int token = cluster_block() + own_token() * splits; token < tile_.tokens;
         token += kConsumerWarps * tokens_together() * splits) {
      const auto sums_at = [&](int column) {
        Sums total{};
        for_each_copy(const_cast<Sums&>(reinterpret_cast<const Sums&>((&buffer[0])[token][column])),
                      [&](int /*block*/, const Sums& share) {
#pragma unroll
                        for (int i = 0; i < kEach; ++i) total.values[i] += share.values[i];
                      });
        return total;
      };
      is_plain ? store_plain<1>(token, own_terms,
                                [&](int /*turn*/) { return sums_at(lane_index() * kEach); })
               : store_any(token, sums_at);
    }
  }

  [[nodiscard]] TILEWRIGHT_DEVICE ChannelTerms channel_terms(int column) const {
    return {decode(load_chunk<kEach>(terms_.scales + column)),
            decode(load_chunk<kEach>(terms_.biases + column)),
            std::is_integral_v<Operand> ? load_chunk<kEach>(terms_.losses + column)
                                        : Chunk<unsigned, kEach>{}};
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Values<kEach> with_terms(int token, const Sums& sums,
                                                           const ChannelTerms& terms) const {
    auto products = generate<kEach>(
        [&](int i) { return static_cast<float>(sums.values[i]) * terms.scales[i]; });
    if constexpr (std::is_integral_v<Operand>) {
      if (call_.weight_sums.count() > 0) {
        const int zero = terms_.token_zeros[token];
        const bool exact = std::is_integral_v<Sum> && call_.weight_sums.dtype() == DType::kInt32;
        products = generate<kEach>([&](int i) {
          const unsigned loss = terms.losses.words[i];
          return exact
                     ? static_cast<float>(sums.values[i] - int64_t{zero} * static_cast<int>(loss)) *
                           terms.scales[i]
                     : fmaf(-call_.product_scale * zero, __uint_as_float(loss), products[i]);
        });
      }
    }
    const float scale = terms_.token_scales[token];
    return generate<kEach>([&](int i) { return fmaf(products[i], scale, terms.biases[i]); });
  }

  /// `kTurns` of a warp's tokens, from `first` on, with their loads in flight together.
  template <int kTurns, class SumsOf>
  TILEWRIGHT_DEVICE void store_plain(int first, const ChannelTerms& terms,
                                     const SumsOf& sums_of) const {
    Values<kEach> results[kTurns];
    int rows[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int token = first + turn * kConsumerWarps;
      results[turn] = with_terms(token, sums_of(turn), terms);
      rows[turn] = token < tile_.tokens ? terms_.token_rows[token] : -1;
    }
    const int column = tile_.first_output + lane_index() * kEach;
    visit_float(call_.epilogue.out.dtype(), [&]<class T>() {
      Chunk<T, kEach> residuals[kTurns] = {};
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (call_.plain_residual == nullptr || rows[turn] < 0) continue;
        const std::byte* const row =
            call_.plain_residual + int64_t{rows[turn]} * call_.residual_stride;
        residuals[turn] = load_chunk<kEach>(reinterpret_cast<const T*>(row) + column);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const Values<kEach> residual = decode(residuals[turn]);
        const auto rounded = encode<T>(generate<kEach>([&](int i) {
          return fmaf(call_.epilogue.residual_scale, residual[i], results[turn][i]);
        }));
        std::byte* const row = call_.plain_out + int64_t{rows[turn]} * call_.out_stride;
        if (rows[turn] >= 0) store_chunk(reinterpret_cast<T*>(row) + column, rounded);
      }
    });
  }

  template <class SumsAt>
  TILEWRIGHT_DEVICE void store_any(int token, const SumsAt& sums_at) const {
    const int column = lane_index() * kEach & (kTileChannels / tokens_together() - 1);
    if (token >= tile_.tokens || column >= tile_.outputs) return;
    const Epilogue& epilogue = call_.epilogue;
    const auto results = activate_chunk<kEach>(
        column, kPartChannels, epilogue.activation, [&](int64_t index, int64_t /*present*/) {
          const int own = static_cast<int>(index);
          return encode<float>(with_terms(token, sums_at(own), channel_terms(own)));
        });
    const float weight = terms_.token_weights[token];
    store_results(epilogue, terms_.token_rows[token], tile_.first_output + column,
                  generate<kEach>([&](int i) { return weight * results[i]; }),
                  tile_.outputs - column);
  }

  const ProductCall& call_;
  Tile tile_;
  const TileTerms<kTokens>& terms_;
  int warp_;
};

}  // namespace tilewright::cuda
