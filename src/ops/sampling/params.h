#pragma once

#include <algorithm>
#include <cmath>

#include "formats/floats.h"

namespace tilewright {

// The values that options may have.
TILEWRIGHT_INLINE bool is_finite(float value) { return std::isfinite(value); }
TILEWRIGHT_INLINE bool is_temperature(float value) { return value >= 0 && is_finite(value); }
TILEWRIGHT_INLINE bool is_divisor(float value) { return value > 0 && is_finite(value); }
TILEWRIGHT_INLINE bool is_share(float value) { return value >= 0 && value <= 1; }

/// One request's filter. The defaults keep every token.
struct Filter {
  float temperature = 1.0F;
  float min_p = 0.0F;
  int64_t top_k = 0;
  float top_p = 1.0F;
  bool rank_ties = false;

  /// Bounded, so that neither 0 nor -inf times it is NaN.
  [[nodiscard]] TILEWRIGHT_INLINE float log2_per_logit() const {
    return std::clamp(kLog2E / temperature, 1e-30F, 1e30F);
  }
};

/// One request's penalties.
struct Penalty {
  float repetition;
  float frequency;
  float presence;

  /// For a token that the request has seen, and has generated `count` times.
  [[nodiscard]] TILEWRIGHT_INLINE float applied_to(float logit, int count) const {
    const float repeated = logit > 0 ? logit / repetition : logit * repetition;
    return repeated - (count > 0 ? frequency * static_cast<float>(count) + presence : 0.0F);
  }
};

struct FilteredLogits {
  Rows rows;
  int64_t vocabulary;
  Floats temperature;
  Floats min_p;
  Integers top_k;
  Floats top_p;
  bool rank_ties;

  [[nodiscard]] TILEWRIGHT_INLINE Filter filter_of(int64_t request) const {
    return {.temperature = temperature.value_or(request, 1.0F),
            .min_p = min_p.value_or(request, 0.0F),
            .top_k = top_k ? top_k[request] : 0,
            .top_p = top_p.value_or(request, 1.0F),
            .rank_ties = rank_ties};
  }
};

struct FilterLogitsParams {
  static constexpr const char* kName = "filter_logits";
  Rows out;
  FilteredLogits logits;
};

struct SampleParams {
  static constexpr const char* kName = "sample";
  Integers tokens;
  FilteredLogits logits;
  Integers seeds;
  Integers steps;
};

struct ApplyPenaltiesParams {
  static constexpr const char* kName = "apply_penalties";
  Rows logits;
  int64_t vocabulary;
  IntegerTable generated_tokens;
  IntegerTable prompt_tokens;
  Floats repetition;
  Floats frequency;
  Floats presence;

  [[nodiscard]] TILEWRIGHT_INLINE Penalty penalty_of(int64_t request) const {
    return {.repetition = repetition.value_or(request, 1.0F),
            .frequency = frequency.value_or(request, 0.0F),
            .presence = presence.value_or(request, 0.0F)};
  }
};

}  // namespace tilewright
