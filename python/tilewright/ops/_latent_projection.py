from torch import Tensor

from tilewright.ops._define import Written, op


@op
def head_linear(out: Written, x: Tensor, weight: Tensor) -> None:
    """out[t, h] = x[t, h] · weight[h], for out `[tokens, heads, n]` and x `[tokens, heads, k]`.

    All three are bf16 or f16, or on a CPU f32. weight is `[heads, k, n]`, dense along either of the
    two, or 16-bit and in strips: `[heads, ⌈n/16⌉, k or more, 16]`.
    """


@op
def project_latent(
    query_latent: Written,
    query_rope: Written,
    latent_cache: Written,
    rope_cache: Written,
    x: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    down_weight: Tensor,
    up_weight: Tensor,
    head_weight: Tensor,
    query_norm: Tensor,
    latent_norm: Tensor,
    *,
    query_bias: Tensor | None = None,
    eps: float = 1e-6,
    normed_query: Written | None = None,
    down_scales: Tensor | None = None,
    down_bias: Tensor | None = None,
    down_x_scale: Tensor | None = None,
    down_x_offset: Tensor | None = None,
    up_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    up_x_scale: Tensor | None = None,
    up_x_offset: Tensor | None = None,
    cache_scale: Tensor | None = None,
    query_scales: Tensor | None = None,
) -> None:
    """All that comes before latent attention, from bf16 or f16 x `[tokens, hidden]`.

        [latent | key | z] = x · down_weightᵀ, and then z = rms(z) · query_norm + query_bias
        [plain | rope] for each head = z · up_weightᵀ
        query_latent = plain · head_weight[head]           query_rope = rotate(rope)
        latent_cache[slot] = rms(latent) · latent_norm     rope_cache[slot] = rotate(key)

    rotate(v) = v · cos + [-v[r/2:], v[:r/2]] · sin, with cos and sin `[tokens, r]`. `normed_query`
    receives z. A negative slot is skipped.

    The first two weights are `[n, k]` in strips of 32 bytes: `[⌈k/c⌉, n, c]`, with n rounded up to
    a multiple of 16 and zeros as padding. A cache is `[pages, page_size, width]`, or in strips
    `[pages, ⌈width/c⌉, page_size, c]`.

    An int8 weight gives (q · weightᵀ + bias) · scales · s. With an `x_scale`, s = 1 and
    q = round(f16(v / x_scale + x_offset)). Without, a row has s = max |v| / 127 and
    q = round(v / s). An int8 `latent_cache` holds round(value / cache_scale), and an int8
    `query_latent` round(value · query_scales[head]).
    """
