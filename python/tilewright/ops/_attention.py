from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Layout


@op
def paged_attention(
    out: Written,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    key_counts: Tensor,
    *,
    layout: Layout = "rows",
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    scale: float | None = None,
    causal: bool = True,
    causal_flags: Tensor | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    log_sum_exp: Written | None = None,
) -> None:
    """Attention over a paged cache (see `write_kv_cache`), for any mix of prefill and decode.

    query is `[tokens, heads, key_size]` and out `[tokens, heads, value_size]`. Request r owns the
    n queries from `query_starts[r]` up to `query_starts[r + 1]`, and has `key_counts[r]` keys in
    the pages of row r of `page_table`. Its query i sits at position p = key_counts[r] - n + i.

    A query sees key j if j ≤ p or its request is not causal (`causal_flags` `[requests]` replaces
    `causal`), and if |j - p| < `window` or that is 0. One that sees no key gives zeros.

    A logit is scale · q · k, with 1 / √key_size as the default scale; then
    soft_cap · tanh(logit / soft_cap) unless that is 0; then plus `alibi_slopes[head]` · (j - p).
    `sinks` `[heads]` are extra logits that have no value. `log_sum_exp`, f32 `[tokens, heads]`,
    receives the natural logarithm of the softmax's denominator.
    """
