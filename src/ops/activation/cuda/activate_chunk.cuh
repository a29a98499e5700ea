// The activation functions, applied to one chunk of a row. Linear's epilogue shares them.
#pragma once

#include "core/fits.h"
#include "cuda/chunk.cuh"
#include "tilewright/activation.h"

namespace tilewright::cuda {

/// x σ(t)
TILEWRIGHT_DEVICE float times_sigmoid(float x, float t) {
  return x * quick_reciprocal(1.0F + quick_exp2(t * -kLog2E));
}

TILEWRIGHT_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }

/// Φ(x), to the bits that `Result` keeps.
template <class Result>
TILEWRIGHT_DEVICE float normal_cdf(float x) {
  const float tail =
      quick_exp2(log2_normal_tail<std::is_same_v<Result, BFloat16>, fused>(fabsf(x)));
  return x < 0 ? tail : 1.0F - tail;
}

template <class Result, int kCount>
TILEWRIGHT_DEVICE Values<kCount> activation_of(const Values<kCount>& x,
                                               const ActivationOptions& options) {
  const auto each = [&](const auto& function) {
    return generate<kCount>([&](int i) { return function(x[i]); });
  };
  switch (options.activation) {
    case Activation::kSilu:
      return each([](float v) { return times_sigmoid(v, v); });
    case Activation::kGelu:
      return each([](float v) { return v * normal_cdf<Result>(v); });
    case Activation::kGeluTanh:  // ½ (1 + tanh u) = σ(2u)
      return each([](float v) {
        constexpr float kLinear = 2.0F * 0.7978845608F;
        return times_sigmoid(v, v * fmaf(v * v, kLinear * 0.044715F, kLinear));
      });
    case Activation::kGeluQuick:
      return each([](float v) { return times_sigmoid(v, 1.702F * v); });
    case Activation::kSwigluOai:
      return each([&](float v) {
        const float gate = v > options.limit ? options.limit : v;
        return times_sigmoid(gate, options.alpha * gate);
      });
    case Activation::kIdentity:
      break;
  }
  return x;
}

/// The results from `column` on, in a row that has `width` of them. `load(index, count)` returns
/// the chunk of operands from `index` on, of which `count` exist.
template <int kCount, class Result = float, class Load>
TILEWRIGHT_DEVICE Values<kCount> activate_chunk(int64_t column, int64_t width,
                                                const ActivationOptions& options,
                                                const Load& load) {
  const int64_t count = width - column;
  const bool interleaved = options.gate == Gate::kInterleaved;
  const bool gated = options.gate != Gate::kNone;
  // Both loads come before any use, so that they are in flight together.
  const auto first = interleaved ? load(2 * column, 2 * count) : load(column, count);
  auto second = decltype(first){};
  if (gated) {
    second = load(interleaved ? 2 * column + kCount : width + column,
                  interleaved ? 2 * count - kCount : count);
  }
  Values<kCount> gate = decode(first);
  Values<kCount> up = decode(second);
  if (interleaved) {
    const auto every_other = [low = gate, high = up](int start) {
      return generate<kCount>([&](int i) {
        return 2 * i < kCount ? low[(2 * i + start) % kCount] : high[(2 * i + start) % kCount];
      });
    };
    gate = every_other(0);
    up = every_other(1);
  }
  gate = activation_of<Result>(gate, options);
  if (!gated) return gate;
  if (options.activation == Activation::kSwigluOai) {
    const float limit = options.limit;
    up = generate<kCount>(
        [&](int i) { return (fabsf(up[i]) > limit ? copysignf(limit, up[i]) : up[i]) + 1.0F; });
  }
  return generate<kCount>([&](int i) { return gate[i] * up[i]; });
}

}  // namespace tilewright::cuda
