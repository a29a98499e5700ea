// From a row's sums to the output, in any of its formats.
#pragma once

#include "ops/attention/cuda/softmax.cuh"

namespace tilewright::cuda {

/// A thread writes this many consecutive channels, and four neighbouring lanes an NVFP4 block.
inline constexpr int kQuad = 4;

/// Adds the sink, and returns what turns the row's sums into its result. One thread `leads` a row.
TILEWRIGHT_DEVICE float finish_row(const PagedAttentionParams& params, const QueryRow& row,
                                   SoftmaxState total, bool leads) {
  float factor = params.result_scale();
  if (params.sinks) {
    const SoftmaxState sink = {params.sinks[row.head] * kLog2E, 1.0F};
    factor *= total.move_to(fmaxf(total.reference, sink.reference));
    total.weight += total.factor_for(sink);
  }
  if (params.log_sum_exp.data != nullptr && leads && row.live) {
    params.store_log_sum(row.token, row.head, total.reference + __log2f(total.weight));
  }
  return total.weight == 0 ? 0.0F : __fdividef(factor, total.weight);
}

/// `kAligned` promises that the output's rows are whole, aligned quads.
template <class T, bool kAligned>
class RowOutput {
 public:
  TILEWRIGHT_DEVICE RowOutput(const PagedAttentionParams& params, const QueryRow& row, float factor)
      : params_(params),
        scales_(params.block_scales.row_of(row.token)),
        first_block_(row.head * static_cast<unsigned>(params.values.width / kNvfp4Block)),
        out_(params.out.at(row.token, row.head)),
        width_(row.live ? static_cast<int>(params.values.width) : 0),
        factor_(factor) {}

  /// The whole warp calls this. Channels past the row's end are dropped.
  template <int kCount>
  TILEWRIGHT_DEVICE void write(int channel, const Values<kCount>& sums) const {
    const auto results = generate<kCount>([&](int i) { return sums[i] * factor_; });
    if constexpr (std::is_same_v<T, Float4E2M1>) {
      write_nvfp4(channel, results);
    } else if constexpr (kAligned) {
      if (channel < width_) store_chunk(reinterpret_cast<T*>(out_) + channel, encode<T>(results));
    } else {
      store_chunk(reinterpret_cast<T*>(out_) + channel, encode<T>(results), width_ - channel);
    }
  }

 private:
  TILEWRIGHT_DEVICE void write_nvfp4(int channel, const Values<kQuad>& results) const {
    const BlockScales& scales = params_.block_scales;
    unsigned largest = 0;  // Compared as bits, so that NaN wins.
    for (const float result : results.values)
      largest = max(largest, __float_as_uint(fabsf(result)));
    largest = max_over(largest, kNvfp4Block / kQuad);
    const unsigned scale = encode_pair<Float8E4M3>(
        __uint_as_float(largest) * (scales.global_scale * (1 / Float4E2M1::kLargest)), 0.0F);
    const float gain = scales.global_scale * quick_reciprocal(decode_pair<Float8E4M3>(scale).x);
    unsigned codes = 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) codes |= encode_float4<int>(results[i] * gain) << 4 * i;
    if (scale == 0) codes = 0;
    // With no more than a store under each condition, the blocks of a row overlap.
    std::byte* const target = out_ + channel / 2;
    const bool inside = channel < width_;
    if constexpr (kAligned) {
      if (inside) *reinterpret_cast<std::uint16_t*>(target) = codes;
    } else if (inside) {
      target[0] = static_cast<std::byte>(codes);
      target[1] = static_cast<std::byte>(codes >> 8);
    }
    const unsigned offset = BlockScales::offset_of(first_block_ + channel / unsigned{kNvfp4Block});
    if (inside && lane_index() % (kNvfp4Block / kQuad) == 0) scales_[offset].bits = scale;
  }

  const PagedAttentionParams& params_;
  Float8E4M3* scales_;
  unsigned first_block_;
  std::byte* out_;
  int width_;
  float factor_;
};

/// Calls `function.template operator()<T>()` with the output's format.
template <class Function>
TILEWRIGHT_DEVICE void visit_output(const PagedAttentionParams& params, const Function& function) {
  if (params.block_scales) return function.template operator()<Float4E2M1>();
  visit_float_or_float8(params.out.dtype, function);
}

}  // namespace tilewright::cuda
