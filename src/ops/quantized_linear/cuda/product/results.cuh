// From a few of a token's sums, which have crossed through shared memory, to its results in `out`.
#pragma once

#include "ops/activation/cuda/activate_chunk.cuh"
#include "ops/linear/cuda/epilogue.cuh"
#include "ops/quantized_linear/cuda/product/call.cuh"

namespace tilewright::cuda {

inline constexpr int kLaneResults = kTileChannels / kWarp;

template <class Sum>
struct alignas(kVectorBytes) LaneSums {
  Sum values[kLaneResults];
};

/// A lane's share of the columns. A warp has one token at a time, or two behind a gate, which
/// halves their results.
template <class Operand, class Sum, int kTokens>
class ResultWriter {
 public:
  TILEWRIGHT_DEVICE ResultWriter(const ProductCall& call, const Tile& tile,
                                 const TileTerms<kTokens>& terms)
      : call_(call),
        terms_(terms),
        tokens_(tile.tokens),
        column_(lane_index() * kEach & (kTileChannels / tokens_together() - 1)),
        first_output_(tile.first_output),
        outputs_(tile.outputs) {
    const bool interleaved = call.epilogue.activation.gate == Gate::kInterleaved;
    channels_[0] = channel_terms(interleaved ? 2 * column_ : column_);
    channels_[1] = channel_terms(interleaved ? 2 * column_ + kEach : column_ | kPartChannels);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE int tokens_together() const {
    return call_.epilogue.activation.gate == Gate::kNone ? 1 : 2;
  }
  [[nodiscard]] TILEWRIGHT_DEVICE int token_of(int warp) const {
    return tokens_together() == 1 ? warp : 2 * warp + lane_index() / (kWarp / 2);
  }

  [[nodiscard]] TILEWRIGHT_DEVICE bool is_plain() const {
    return call_.is_linear && call_.has_plain_rows && outputs_ == kTileChannels;
  }

  /// If `is_plain`: `kTurns` tokens that are `kConsumerWarps` apart, with their loads in flight
  /// together. `sums_at(token, column)` reads `LaneSums`.
  template <int kTurns, class SumsAt>
  TILEWRIGHT_DEVICE void write_plain(int first, const SumsAt& sums_at) const {
    Values<kEach> results[kTurns];
    int rows[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int token = first + turn * kConsumerWarps;
      results[turn] = with_terms(token, sums_at(token, column_), channels_[0]);
      rows[turn] = token < tokens_ ? terms_.token_rows[token] : -1;
    }
    store_plain(results, rows);
  }

  template <class SumsAt>
  TILEWRIGHT_DEVICE void write(int token, const SumsAt& sums_at) const {
    if (token >= tokens_ || column_ >= outputs_) return;
    const int row = terms_.token_rows[token];
    const float weight = terms_.token_weights[token];
    int loads = 0;
    const auto results = activate_chunk<kEach>(
        column_, kPartChannels, call_.epilogue.activation, [&](int64_t index, int64_t /*present*/) {
          return encode<float>(
              with_terms(token, sums_at(token, static_cast<int>(index)), channels_[loads++]));
        });
    const auto weighted = generate<kEach>([&](int i) { return weight * results[i]; });
    if (call_.has_plain_rows && column_ + kEach <= outputs_ && first_output_ % kEach == 0) {
      return store_plain<1>({weighted}, {row});
    }
    store_results(call_.epilogue, row, first_output_ + column_, weighted, outputs_ - column_);
  }

 private:
  static constexpr int kEach = kLaneResults;

  struct ChannelTerms {
    Values<kEach> scales;
    Values<kEach> biases;
    Chunk<unsigned, kEach> losses;
  };

  [[nodiscard]] TILEWRIGHT_DEVICE ChannelTerms channel_terms(int column) const {
    return {decode(load_chunk<kEach>(terms_.scales + column)),
            decode(load_chunk<kEach>(terms_.biases + column)),
            std::is_integral_v<Operand> ? load_chunk<kEach>(terms_.losses + column)
                                        : Chunk<unsigned, kEach>{}};
  }

  [[nodiscard]] TILEWRIGHT_DEVICE Values<kEach> with_terms(int token, const LaneSums<Sum>& sums,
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

  /// Negative rows are skipped.
  template <int kTurns>
  TILEWRIGHT_DEVICE void store_plain(const Values<kEach> (&results)[kTurns],
                                     const int (&rows)[kTurns]) const {
    const int column = first_output_ + column_;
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

  const ProductCall& call_;
  const TileTerms<kTokens>& terms_;
  int tokens_;
  int column_;
  int first_output_;
  int outputs_;
  ChannelTerms channels_[2];  ///< Of its results, or with a gate of their two operands.
};

}  // namespace tilewright::cuda
