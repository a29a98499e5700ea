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
    query_starts: Tensor | None,
    key_counts: Tensor,
    *,
    layout: Layout = "rows",
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    scale: float | None = None,
    causal: bool = True,
    causal_flags: Tensor | None = None,
    window: int = 0,
    window_behind_only: bool = False,
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    log_sum_exp: Written | None = None,
    base2_log: bool = False,
    page_starts: Tensor | None = None,
    scale_factor: Tensor | None = None,
    out_scale: float = 1.0,
    out_scale_factor: Tensor | None = None,
    block_scales: Written | None = None,
    global_scale: float = 1.0,
    first_scale_row: int = 0,
) -> None:
    """Attention over a paged cache (see `write_kv_cache`), for any mix of prefill and decode.

    query is `[tokens, heads, key_size]` and out `[tokens, heads, value_size]`. Request r owns the
    n queries from `query_starts[r]` up to `query_starts[r + 1]`, and has `key_counts[r]` keys in
    the pages of row r of `page_table`. Its query i sits at position p = key_counts[r] - n + i.
    Without `query_starts`, requests own equal shares of the queries.

    A query sees key j if j ≤ p or its request is not causal (`causal_flags` `[requests]` replaces
    `causal`), and if |j - p| < `window` or that is 0; `window_behind_only` drops that limit for
    j > p. One that sees no key gives zeros.

    A logit is scale · q · k, with 1 / √key_size as the default scale; then
    soft_cap · tanh(logit / soft_cap) unless that is 0; then plus `alibi_slopes[head]` · (j - p).
    `sinks` `[heads]` are extra logits that have no value. `log_sum_exp`, f32 `[tokens, heads]`,
    receives ln of the softmax's denominator, or log₂ with `base2_log`.

    With `page_starts` `[requests + 1]`, `page_table` is one list, in which request r's pages start
    at `page_starts[r]`, and `key_counts` counts only the keys in each request's last page.

    `out_scale` multiplies the result. `scale_factor` and `out_scale_factor` are tensors of one
    float that multiply `scale` and `out_scale`, for scales that live on the device.

    query and out may be fp8. With `block_scales`, out is NVFP4: uint8 and half as wide, with the
    even channel's e2m1 code in the low half of a byte. Each 16 channels share the e4m3 scale
    s = global_scale · max |y| / 6, and store y · global_scale / s. `block_scales` is e4m3
    `[rows, columns]`, in the 128 × 4 tiles that block-scaled GEMMs read: rows are a multiple of
    128, and columns a token's blocks, rounded up to 4. Token t has row `first_scale_row` + t.
    """
