// The lightning indexer, which picks the keys that sparse attention will read.
#pragma once

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// The integer tensors have a row or an element for each request.
struct IndexerOptions {
  Tensor page_table;  ///< Without it, request r's keys are page r.
  Tensor key_counts;  ///< Required with `page_table`. By default a page is full.
  Tensor key_ends;    ///< Instead of both: where each request's keys end, in the only page.
  /// Where each request's queries end. Without it, requests own equal shares of the queries.
  Tensor query_ends;
  Tensor query_counts;  ///< How many queries at the start of each equal share are real.
  /// Whether query i of n sees only the keys up to position key_count - n + i.
  bool causal = true;
  Tensor query_scales;  ///< For int8: floats `[tokens, heads]`.
  Tensor key_scales;    ///< For int8: floats `[pages, page_size]`.
};

/// Fills each row of int32 `positions` `[tokens, count]` with the positions of the best keys that
/// its query sees: by descending score, the lower position first on ties, and then -1.
///
/// query is `[tokens, heads, size]`, weights `[tokens, heads]` and keys `[pages, page_size, size]`.
/// For bf16 and f16, score = Σ_h weight_h · relu(q_h · k). For int8,
/// score = key_scale · Σ_h f16(weight_h · query_scale_h) · f16(relu(q_h · k) / 1024).
/// A NaN score counts as -inf.
TILEWRIGHT_API void select_keys(const Tensor& positions, const Tensor& query, const Tensor& weights,
                                const Tensor& keys, const IndexerOptions& options = {});

}  // namespace tilewright
