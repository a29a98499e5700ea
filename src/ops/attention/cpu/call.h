// Paged and sparse attention as one kind of call. In a sparse one, each token is a request that
// sees all of its keys: those of the first cache, and then those of the second.
#pragma once

#include "ops/attention/sparse_params.h"

namespace tilewright::cpu {

struct AttentionCall {
  const PagedAttentionParams& params;
  const SparseAttentionParams* sparse = nullptr;

  [[nodiscard]] int64_t request_count() const {
    return sparse == nullptr ? params.request_count() : params.token_count;
  }

  [[nodiscard]] Request request(int64_t index) const {
    if (sparse == nullptr) return params.request(index);
    const int64_t limit = sparse->scope_of(index).limit;
    return {
        .tokens = {index, index + 1},
        .key_count = sparse->first.key_count(index, limit) + sparse->extra.key_count(index, limit),
        .behind = params.behind,
        .ahead = params.ahead};
  }

  [[nodiscard]] bool is_packed() const { return sparse != nullptr && sparse->first.packed(); }

  /// What keys and values are when they reach a multiplier.
  [[nodiscard]] DType operand_dtype() const {
    return is_packed() ? DType::kBFloat16 : params.keys.dtype();
  }

  /// The channels of a key that lie in a cache of their own.
  [[nodiscard]] int64_t rope_width() const { return sparse == nullptr ? 0 : sparse->rope.width; }
};

}  // namespace tilewright::cpu
