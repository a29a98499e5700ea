#pragma once

#include "formats/floats.h"

namespace tilewright {

/// One request's filter. The defaults keep every token.
struct Filter {
  float temperature = 1.0F;
  float min_p = 0.0F;
  int64_t top_k = 0;
  float top_p = 1.0F;
};

struct FilteredLogits {
  Rows rows;
  int64_t vocabulary;
  Floats temperature;
  Floats min_p;
  Integers top_k;
  Floats top_p;

  [[nodiscard]] TILEWRIGHT_INLINE Filter filter_of(int64_t request) const {
    return {.temperature = temperature.value_or(request, 1.0F),
            .min_p = min_p.value_or(request, 0.0F),
            .top_k = top_k ? top_k[request] : 0,
            .top_p = top_p.value_or(request, 1.0F)};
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
};

}  // namespace tilewright
