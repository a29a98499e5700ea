from torch import Tensor

from tilewright.ops._define import Written, op


@op
def select_keys(
    positions: Written,
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    page_table: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    key_ends: Tensor | None = None,
    query_ends: Tensor | None = None,
    query_counts: Tensor | None = None,
    causal: bool = True,
    query_scales: Tensor | None = None,
    key_scales: Tensor | None = None,
) -> None:
    """The lightning indexer: the positions of the best keys that each query sees.

    A row of int32 `positions` is by descending score, the lower position first on ties, and then
    -1. query is `[tokens, heads, size]`, weights `[tokens, heads]` and keys
    `[pages, page_size, size]`. For bf16 and f16, score = Σ_h weight_h · relu(q_h · k). For int8,
    score = key_scale · Σ_h f16(weight_h · query_scale_h) · f16(relu(q_h · k) / 1024), and the
    scales are shaped like their tensors without `size`. A NaN score counts as -inf.

    Request r has `key_counts[r]` keys in the pages of row r of `page_table`, or without a table in
    page r. Or `key_ends` cuts the only page into requests. `query_ends` does so for the queries.
    Without it requests own equal shares, of which the first `query_counts[r]` are real. With
    `causal`, query i of n sees the keys up to position key_count - n + i.
    """
