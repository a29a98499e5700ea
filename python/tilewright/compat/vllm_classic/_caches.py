"""Paged attention over the classic cache, and writes and copies in every layout."""

from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank, check_shape, choose
from tilewright.compat.vllm_classic._quantize import FP8_KINDS

_KEY_RANKS = {"NHD": 4, "HND": 4, "STD": 5}


def _viewed(
    op: str,
    keys: Tensor,
    values: Tensor,
    form: str,
    kv_cache_dtype: str,
    scales: tuple[float, float],
) -> dict[str, Any]:
    """Two caches as the arguments of a native op."""
    check_rank(op, choose(op, "kv_cache_format", form, _KEY_RANKS), key_cache=keys)
    check_rank(op, 4, value_cache=values)
    if form == "NHD":
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    kind = choose(op, "kv_cache_dtype", kv_cache_dtype, FP8_KINDS)
    if kv_cache_dtype == "auto":
        return {"key_cache": keys, "value_cache": values}
    check_dtype(op, "key_cache", keys, torch.uint8, kind)
    check_dtype(op, "value_cache", values, torch.uint8, kind)
    return {
        "key_cache": keys.view(kind),
        "value_cache": values.view(kind),
        "key_scale": scales[0],
        "value_scale": scales[1],
    }


def _attend(
    op: str,
    out: Tensor,
    query: Tensor,
    caches: dict[str, Any],
    kv_heads: Tensor | int,
    block_size: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    **options: Any,
) -> None:
    _, heads, _, page_size = caches["value_cache"].shape
    if isinstance(kv_heads, Tensor):
        options["head_mapping"] = kv_heads
    elif kv_heads != heads:
        raise ValueError(
            f"{op}: the number of KV heads must be the cache's {heads}, got {kv_heads}"
        )
    if block_size != page_size:
        raise ValueError(f"{op}: `block_size` must be the cache's {page_size}, got {block_size}")
    check_shape(op, query.shape[:1], seq_lens=seq_lens)
    options |= {"page_table": block_tables, "query_starts": None, "key_counts": seq_lens}
    ops.paged_attention(out, query, **caches, **options)


def paged_attention_v1(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    head_mapping: Tensor | int,
    scale: float,
    block_tables: Tensor,
    context_lens: Tensor,
    block_size: int,
    max_context_len: int,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str | None = None,
) -> None:
    """`head_mapping` gives each head's KV head, or is the number of KV heads."""
    op, kind = "paged_attention_v1", "auto" if kv_cache_dtype is None else kv_cache_dtype
    caches = _viewed(op, key_cache, value_cache, "STD", kind, (1.0, 1.0))
    sizes = (head_mapping, block_size, block_tables, context_lens)
    _attend(op, output, query, caches, *sizes, scale=scale, alibi_slopes=alibi_slopes)


def paged_attention_v2(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: float,
    v_scale: float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """`exp_sum`, `max_logits` and `tmp_out` are scratch, and are left alone."""
    op = "paged_attention_v2"
    caches = _viewed(op, key_cache, value_cache, "STD", kv_cache_dtype, (k_scale, v_scale))
    options: dict[str, Any] = {"scale": scale, "alibi_slopes": alibi_slopes}
    if blocksparse_vert_stride > 1:
        if blocksparse_block_size < 1:
            raise ValueError(
                f"{op}: `blocksparse_block_size` must be positive, got {blocksparse_block_size}"
            )
        check_rank(op, 3, query=query)
        step = blocksparse_head_sliding_step
        heads = query.shape[1] if step >= 0 else num_kv_heads
        options |= {
            "pattern_block": blocksparse_block_size,
            "local_blocks": blocksparse_local_blocks,
            "vertical_stride": blocksparse_vert_stride,
            "first_phase": tp_rank * heads * abs(step) + 1,
            "head_phase" if step >= 0 else "kv_head_phase": abs(step),
        }
    _attend(op, out, query, caches, num_kv_heads, block_size, block_tables, seq_lens, **options)


def paged_attention_rocm(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: float,
    v_scale: float,
) -> None:
    op = "paged_attention_rocm"
    caches = _viewed(op, key_cache, value_cache, "STD", kv_cache_dtype, (k_scale, v_scale))
    sizes = (num_kv_heads, block_size, block_tables, seq_lens)
    _attend(op, out, query, caches, *sizes, scale=scale, alibi_slopes=alibi_slopes)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: float,
    v_scale: float,
) -> None:
    op = "reshape_and_cache"
    caches = _viewed(op, key_cache, value_cache, "STD", kv_cache_dtype, (k_scale, v_scale))
    ops.write_kv_cache(key=key, value=value, slots=slot_mapping, **caches)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: float,
    v_scale: float,
) -> None:
    op = "reshape_and_cache_flash"
    caches = _viewed(op, key_cache, value_cache, "NHD", kv_cache_dtype, (k_scale, v_scale))
    ops.write_kv_cache(key=key, value=value, slots=slot_mapping, **caches)


def reshape_and_cache_flashinfer(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: float,
    v_scale: float,
    kv_cache_format: str = "NHD",
    key_cache_scales: Tensor | None = None,
    value_cache_scales: Tensor | None = None,
) -> None:
    """int8 caches take "auto", and their scales are outputs: f32 `[blocks, heads, block_size]`."""
    op, scales = "reshape_and_cache_flashinfer", (k_scale, v_scale)
    ops.write_kv_cache(
        key=key,
        value=value,
        slots=slot_mapping,
        key_slot_scales=key_cache_scales,
        value_slot_scales=value_cache_scales,
        **_viewed(op, key_cache, value_cache, kv_cache_format, kv_cache_dtype, scales),
    )


def copy_blocks(
    key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> None:
    if len(value_caches) != len(key_caches):
        raise ValueError(
            f"copy_blocks: `value_caches` must have {len(key_caches)} layers like `key_caches`, "
            f"got {len(value_caches)}"
        )
    ops.copy_pages([*key_caches, *value_caches], block_mapping)


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    ops.copy_pages([dst], block_mapping, sources=[src])
