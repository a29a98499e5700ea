"""The ops of vLLM's own back ends for latent attention."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright import ops
from tilewright.integrations.vllm.ops._table import Table

KERNELS = Table()

_OPTIONS = (
    "float sm_scale, float logit_cap, bool is_cross_attn, int sliding_window_size, "
    "Tensor? encoder_lens, Tensor? sinks"
)


@KERNELS.op("(Tensor kv_c_normed, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping) -> ()")
def concat_and_cache_mla_cpu(latent: Tensor, key: Tensor, cache: Tensor, slots: Tensor) -> None:
    rank, count = latent.shape[1], len(slots)
    pages = cache.unsqueeze(1)
    ops.write_kv_cache(
        pages[..., :rank], pages[..., rank:], latent[:count, None], key[:count, None], slots
    )


@KERNELS.op("(Tensor(a!) out, Tensor mat1, Tensor mat2, bool is_vnni, Tensor? scale) -> ()")
def bmm_cpu(out: Tensor, mat1: Tensor, mat2: Tensor, is_vnni: bool, scale: Tensor | None) -> None:
    """out[b] = scale · mat1[b] · mat2[b]ᵀ. Only an e4m3 `mat2` has a scale."""
    ops.grouped_linear(
        out,
        mat1,
        mat2,
        None if scale is None else scale.view(1, 1, 1).expand(len(mat2), 1, 1),
        format="packed" if is_vnni else "rows",
        code="e4m3" if mat2.dtype is torch.float8_e4m3fn else "float",
        counts=torch.full((len(mat2),), mat1.shape[1]),
    )


def _by_slot(buffer: Tensor) -> Tensor:
    """`[slots, heads, size]` as pages of one slot."""
    return buffer.unsqueeze(2)


def _refuse(op: str, **given: object) -> None:
    for name, value in given.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"{op}: `{name}` is not supported")


@KERNELS.op(
    "(Tensor query, Tensor k_buffer, Tensor v_buffer, Tensor(a!) output, Tensor? key, "
    "Tensor? value, Tensor? loc, Tensor attn_logits, Tensor req_to_token, "
    f"Tensor req_pool_indices, Tensor seq_lens, {_OPTIONS}) -> ()"
)
def decode_attention_cpu(
    query: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    output: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    loc: Tensor | None,
    attn_logits: Tensor,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    sm_scale: float,
    logit_cap: float,
    is_cross_attn: bool,
    sliding_window_size: int,
    encoder_lens: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """`attn_logits` is scratch, which we do not need."""
    _refuse(
        "decode_attention_cpu",
        key=key,
        value=value,
        loc=loc,
        is_cross_attn=is_cross_attn,
        sliding_window_size=max(sliding_window_size, 0),
        encoder_lens=encoder_lens,
    )
    caches, table = (_by_slot(k_buffer), _by_slot(v_buffer)), req_to_token[req_pool_indices]
    ops.paged_attention(
        output,
        query,
        *caches,
        table,
        None,
        seq_lens,
        scale=sm_scale,
        soft_cap=logit_cap,
        sinks=sinks,
    )


@KERNELS.op(
    "(Tensor q_extend, Tensor? k_extend, Tensor? v_extend, Tensor(a!) o_extend, Tensor k_buffer, "
    "Tensor v_buffer, Tensor req_to_token, Tensor req_pool_indices, Tensor seq_lens, "
    "Tensor extend_seq_lens, Tensor extend_start_loc, int max_len_extend, "
    f"{_OPTIONS}, Tensor? tree_mask=None) -> ()"
)
def extend_attention_cpu(
    q_extend: Tensor,
    k_extend: Tensor | None,
    v_extend: Tensor | None,
    o_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    extend_start_loc: Tensor,
    max_len_extend: int,
    sm_scale: float,
    logit_cap: float,
    is_cross_attn: bool,
    sliding_window_size: int,
    encoder_lens: Tensor | None,
    sinks: Tensor | None,
    tree_mask: Tensor | None = None,
) -> None:
    """vLLM has already stored `k_extend` and `v_extend`, so they are read from the buffers."""
    op = "extend_attention_cpu"
    _refuse(
        op,
        is_cross_attn=is_cross_attn,
        sliding_window_size=max(sliding_window_size, 0),
        encoder_lens=encoder_lens,
        tree_mask=tree_mask,
    )
    starts = pad(extend_seq_lens.cumsum(0), (1, 0))
    if not torch.equal(starts[:-1], extend_start_loc.long()):
        raise ValueError(
            f"{op}: `extend_start_loc` must leave no gaps, got {extend_start_loc.tolist()}"
        )
    caches, table = (_by_slot(k_buffer), _by_slot(v_buffer)), req_to_token[req_pool_indices]
    ops.paged_attention(
        o_extend,
        q_extend,
        *caches,
        table,
        starts,
        seq_lens,
        scale=sm_scale,
        soft_cap=logit_cap,
        sinks=sinks,
    )
