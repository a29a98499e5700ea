// The indexer's two kernels, which take a few tokens at a time so that scratch stays bounded.
#pragma once

#include "cuda/device.cuh"
#include "ops/indexer/params.h"

namespace tilewright::cuda {

/// The scores of some tokens, as unsigned integers in the same order.
struct ScoreRows {
  static constexpr int kAlignment = 64;  ///< Of `stride`.

  Range tokens;
  unsigned* data;
  int64_t stride;

  [[nodiscard]] TILEWRIGHT_INLINE unsigned* row(int64_t token) const {
    return data + (token - tokens.begin) * stride;
  }
};

/// Fills each row as far as its token sees.
void score_keys(const SelectKeysParams& params, const ScoreRows& scores, cudaStream_t stream);

/// Writes those tokens' `positions`.
void rank_keys(const SelectKeysParams& params, const ScoreRows& scores, cudaStream_t stream);

}  // namespace tilewright::cuda
