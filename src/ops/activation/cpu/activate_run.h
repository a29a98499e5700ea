// The activation functions, applied to one run of values. Linear's epilogue shares them.
#pragma once

#include "cpu/simd/math.h"
#include "tilewright/activation.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {

template <Activation kActivation, class Result>
TILEWRIGHT_INLINE F32 activation_of(F32 x) {
  if constexpr (kActivation == Activation::kSilu) {
    return times_sigmoid<Result>(x, x * -kLog2E);
  } else if constexpr (kActivation == Activation::kGelu) {
    return x * normal_cdf<Result>(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // ½ (1 + tanh u) = σ(2u)
    constexpr float kLinear = -2.0F * 0.7978845608F * kLog2E;
    return times_sigmoid<Result>(x, x * polynomial(x * x, kLinear, kLinear * 0.044715F));
  } else if constexpr (kActivation == Activation::kGeluQuick) {
    return times_sigmoid<Result>(x, x * (-1.702F * kLog2E));
  } else {
    return x;
  }
}

template <Activation kActivation, class T>
[[gnu::flatten]] void activate_run_as(T* out, const T* x, const T* up, int64_t count,
                                      ActivationOptions options) {
  constexpr Order kOrder = kFastOrder<T>;
  const auto gated = [&](F32 gate, F32 factor) {
    if constexpr (kActivation == Activation::kSwigluOai) {
      gate = min(splat(options.limit), gate);
      factor = min(splat(options.limit), max(splat(-options.limit), factor)) + 1.0F;
      return times_sigmoid<T>(gate, gate * (-options.alpha * kLog2E)) * factor;
    } else {
      return activation_of<kActivation, T>(gate) * factor;
    }
  };
  if (options.gate == Gate::kHalves) {
    vectorize<kPairLanes>(count, [&](int64_t i, auto lanes) {
      const Pair result =
          each(gated, load_pair<kOrder>(x + i, lanes), load_pair<kOrder>(up + i, lanes));
      store_pair<kOrder>(out + i, result, lanes);
    });
  } else if (options.gate == Gate::kInterleaved) {
    vectorize<kLanes>(count, [&]<class Lanes>(int64_t i, Lanes lanes) {
      Lanes both = lanes;
      if constexpr (!kIsFull<Lanes>) both.count *= 2;
      const Pair operands = load_pair<Order::kEvenOdd>(x + 2 * i, both);
      store(out + i, gated(operands.first, operands.second), lanes);
    });
  } else {
    const auto plain = [](F32 values) { return activation_of<kActivation, T>(values); };
    vectorize<kPairLanes>(count, [&](int64_t i, auto lanes) {
      store_pair<kOrder>(out + i, each(plain, load_pair<kOrder>(x + i, lanes)), lanes);
    });
  }
}

/// Writes `count` results. `up` is read for `Gate::kHalves` alone, and `out` may be `x`.
template <class T>
void activate_run(T* out, const T* x, const T* up, int64_t count,
                  const ActivationOptions& options) {
  switch (options.activation) {
    case Activation::kIdentity:
      return activate_run_as<Activation::kIdentity>(out, x, up, count, options);
    case Activation::kSilu:
      return activate_run_as<Activation::kSilu>(out, x, up, count, options);
    case Activation::kGelu:
      return activate_run_as<Activation::kGelu>(out, x, up, count, options);
    case Activation::kGeluTanh:
      return activate_run_as<Activation::kGeluTanh>(out, x, up, count, options);
    case Activation::kGeluQuick:
      return activate_run_as<Activation::kGeluQuick>(out, x, up, count, options);
    case Activation::kSwigluOai:
      return activate_run_as<Activation::kSwigluOai>(out, x, up, count, options);
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
