"""Paged attention and its cache."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat.vllm_cpu._isa_hints import check_isa_hint

_CACHE_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def _typed_cache(op: str, cache: Tensor, kv_cache_dtype: str, input_dtype: torch.dtype) -> Tensor:
    """`cache` as what it holds: vLLM allocates an fp8 cache as bytes."""
    dtype = input_dtype if kv_cache_dtype == "auto" else _CACHE_DTYPES.get(kv_cache_dtype)
    if dtype is None:
        raise ValueError(
            f"{op}: `kv_cache_dtype` must be one of auto, {', '.join(_CACHE_DTYPES)}, "
            f"got {kv_cache_dtype!r}"
        )
    if cache.dtype is dtype:
        return cache
    stored = torch.uint8 if dtype.itemsize == 1 else dtype
    if cache.dtype is not stored:
        raise TypeError(
            f"{op}: a cache of kind {kv_cache_dtype} must be {stored}, got {cache.dtype}"
        )
    return cache.view(dtype)


def cpu_attn_has_isa(isa: str) -> bool:
    """Upstream answers True only for RISC-V's vector extension."""
    return False


def get_scheduler_metadata(
    num_req: int,
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    seq_lens: Tensor,
    dtype: torch.dtype,
    query_start_loc: Tensor,
    casual: bool,
    window_size: int,
    isa_hint: str,
    enable_kv_split: bool,
    dynamic_causal: Tensor | None,
) -> Tensor:
    """An empty plan: attention plans each call from its own arguments, in microseconds."""
    check_isa_hint("get_scheduler_metadata", "isa_hint", isa_hint)
    return torch.empty(0, dtype=torch.uint8)


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    isa: str,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    op = "cpu_attn_reshape_and_cache"
    check_isa_hint(op, "isa", isa)
    scaled = kv_cache_dtype.startswith("fp8")
    ops.write_kv_cache(
        _typed_cache(op, key_cache, kv_cache_dtype, key.dtype),
        _typed_cache(op, value_cache, kv_cache_dtype, key.dtype),
        key,
        value,
        slot_mapping,
        layout="packed",
        key_scale=k_scale if scaled else 1.0,
        value_scale=v_scale if scaled else 1.0,
    )


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window_size: int,
    block_table: Tensor,
    softcap: float,
    scheduler_metadata: Tensor,
    s_aux: Tensor | None,
    dynamic_causal: Tensor | None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    op = "cpu_attention_with_kv_cache"
    if sliding_window_size < 1 and sliding_window_size != -1:
        raise ValueError(
            f"{op}: `sliding_window_size` must be positive or -1, got {sliding_window_size}"
        )
    scaled = kv_cache_dtype.startswith("fp8")
    ops.paged_attention(
        output,
        query,
        _typed_cache(op, key_cache, kv_cache_dtype, query.dtype),
        _typed_cache(op, value_cache, kv_cache_dtype, query.dtype),
        block_table,
        query_start_loc,
        seq_lens,
        layout="packed",
        key_scale=k_scale if scaled else 1.0,
        value_scale=v_scale if scaled else 1.0,
        scale=scale,
        causal=causal,
        causal_flags=dynamic_causal,
        window=max(sliding_window_size, 0),
        soft_cap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
    )


def mla_decode_kvcache(
    out: Tensor,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
) -> None:
    """`kv_cache` is `[blocks, block_size, size]`, and a value is the start of its key."""
    keys = kv_cache.unsqueeze(1)
    values = keys[..., : out.shape[-1]]
    ops.paged_attention(out, query, keys, values, block_tables, None, seq_lens, scale=scale)


def compute_slot_mapping_kernel_impl(
    query_start_loc: Tensor,
    positions: Tensor,
    block_table: Tensor,
    slot_mapping: Tensor,
    block_size: int,
) -> None:
    ops.map_slots(slot_mapping, positions, block_table, query_start_loc, block_size)
