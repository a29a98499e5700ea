// The checks that paged and sparse attention share.
#pragma once

#include <cmath>
#include <optional>

#include "core/checks.h"

namespace tilewright {

/// Returns how many tokens each request has if there are no `query_starts`.
inline int64_t check_query_starts(Checks& checks, const Tensor& query_starts, int64_t requests,
                                  int64_t tokens) {
  checks.optional_input("query_starts", query_starts).integer().shape({requests + 1});
  const int64_t tokens_each = requests > 0 ? tokens / requests : 0;
  if (!query_starts && tokens_each * requests != tokens) {
    checks.fail("query", text("have the same number of tokens for each of ", requests, " requests"),
                text(tokens));
  }
  return tokens_each;
}

/// Returns the scale of logits that sum over `channels`.
inline float check_softmax(Checks& checks, const Tensor& query, int64_t channels,
                           std::optional<float> given, const Tensor& sinks,
                           const Tensor& log_sum_exp) {
  checks.optional_input("sinks", sinks).floating().shape({query.size(1)});
  checks.optional_output("log_sum_exp", log_sum_exp)
      .dtype(DType::kFloat32)
      .shape({query.size(0), query.size(1)});
  const float scale = given.value_or(1.0F / std::sqrt(static_cast<float>(channels)));
  checks.require(std::isfinite(scale), "scale", "be finite", scale);
  return scale;
}

}  // namespace tilewright
