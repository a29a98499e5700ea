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
    head_mapping: Tensor | None = None,
    pattern_block: int = 0,
    local_blocks: int = 0,
    vertical_stride: int = 1,
    first_phase: int = 0,
    head_phase: int = 0,
    kv_head_phase: int = 0,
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

    For latent attention (MLA), `value_cache` is a view of the first columns of `key_cache`.
    `head_mapping` `[heads]` names each head's cache head; without it, neighbours share one.

    With a `pattern_block` B, head h of cache head g sees key j only if j // B > p // B -
    `local_blocks`, or if `vertical_stride` divides j // B + `first_phase` + h · `head_phase` +
    g · `kv_head_phase`.
    """


@op
def sparse_attention(
    out: Written,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    indices: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    log_sum_exp: Written | None = None,
    query_rope: Tensor | None = None,
    rope_cache: Tensor | None = None,
    page_table: Tensor | None = None,
    key_counts: Tensor | None = None,
    key_starts: Tensor | None = None,
    query_starts: Tensor | None = None,
    query_counts: Tensor | None = None,
    causal: bool = False,
    block_size: int = 1,
    index_counts: Tensor | None = None,
    page_size: int = 0,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    extra_page_size: int = 0,
) -> None:
    """Attention of each token over the keys that its row of `indices` `[tokens, count]` selects.

    query is `[tokens, heads, key_size]` and out `[tokens, heads, value_size]`. All heads share the
    caches, `[pages, page_size, width]`. `value_cache` may be a view of the first columns of
    `key_cache`. `query_rope` and `rope_cache` are more channels of the queries and keys. Or
    `key_cache` is the uint8 pages of `store_latent`, of `page_size` tokens whose 512 channels are
    both key and value, and `value_cache` is None.

    Index m selects `block_size` slots from m · block_size. Negative indices are skipped, as are
    those past `index_counts`, whose entries each serve an equal share of the tokens. Repeats count
    each time. A token with no key gives zeros.

    With `page_table` and `key_counts`, or with `key_starts` `[requests + 1]` for requests in
    consecutive slots, indices select positions in the token's request instead. Requests own tokens
    as in `paged_attention`, and those after the first `query_counts[r]` are padding. With `causal`,
    query i of n sees only the first key_count - n + i + 1 positions. A query that sees L positions
    drops later ones, and reads only ⌈L / block_size⌉ indices.

    `extra_cache` is a second cache in the same softmax, of the first one's form, with its own
    indices (one slot each), counts and page size.

    The default scale is 1 / √(key_size + rope_size). `sinks` `[heads]` are extra logits that have
    no value. `log_sum_exp`, f32 `[tokens, heads]`, receives ln Σ e^logit without the sink, or +∞
    if there is no key.
    """
