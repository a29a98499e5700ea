"""SGLang's K cache for DeepSeek-V4, and the attention that reads it."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from tilewright import ops

__all__ = [
    "NopeFp8RopeBf16Pack",
    "SetKAndS",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "quant_to_nope_fp8_rope_bf16_pack_triton",
]

_TOKEN_BYTES = 584


@dataclass
class NopeFp8RopeBf16Pack:
    """Quantised tokens, as `ops.quantize_latent` describes them."""

    k_nope_fp8: Tensor
    k_rope_bf16: Tensor
    scale_k_nope_ue8m0: Tensor

    def slice_pack(self, _slice: slice | Tensor) -> Self:
        """The same tokens of all three tensors."""
        return type(self)(
            self.k_nope_fp8[_slice], self.k_rope_bf16[_slice], self.scale_k_nope_ue8m0[_slice]
        )


def quant_to_nope_fp8_rope_bf16_pack_triton(k_bf16: Tensor) -> NopeFp8RopeBf16Pack:
    """Quantises bf16 `[tokens, 512]`."""
    tokens = k_bf16.shape[:1]
    values = k_bf16.new_empty((*tokens, 448), dtype=torch.float8_e4m3fn)
    rope = k_bf16.new_empty((*tokens, 64))
    scales = k_bf16.new_empty((*tokens, 7), dtype=torch.uint8)
    dense = k_bf16 if k_bf16.stride()[-1:] == (1,) else k_bf16.contiguous()
    ops.quantize_latent(values, rope, scales, dense)
    return NopeFp8RopeBf16Pack(values, rope, scales)


class _Pool(Protocol):
    @property
    def page_size(self) -> int: ...


class SetKAndS:
    @classmethod
    def execute(
        cls, pool: _Pool, buf: Tensor, loc: Tensor, nope_fp8_rope_bf16_pack: NopeFp8RopeBf16Pack
    ) -> None:
        """Stores token t of the pack at location `loc[t]` of `buf`, unless that is negative."""
        pack = nope_fp8_rope_bf16_pack
        ops.store_latent(
            buf, pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0, loc, pool.page_size
        )


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[None, None]:
    """Nothing: attention plans each call itself."""
    return None, None


def _pages(name: str, cache: Tensor) -> Tensor:
    """The bytes of each page. FlashMLA's view of them as tokens is only nominal."""
    if cache.shape[2:] != (1, _TOKEN_BYTES) or cache.itemsize != 1 or not cache[:1].is_contiguous():
        raise ValueError(
            f"flash_mla_with_kvcache: `{name}` must be contiguous pages of bytes, "
            f"[pages, page_size, 1, {_TOKEN_BYTES}], got {cache.dtype} {list(cache.shape)}"
        )
    return cache.view(torch.uint8).flatten(1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """FlashMLA's sparse decode, from the pages that `SetKAndS` fills.

    q is `[batch, queries, heads, 512]`. Returns a result of that shape, and the f32 log-sum-exp
    `[batch, heads, queries]`.
    """
    op = "flash_mla_with_kvcache"
    if (
        indices is None
        or not is_fp8_kvcache
        or causal
        or block_table is not None
        or cache_seqlens is not None
    ):
        raise ValueError(
            f"{op}: only sparse decode is supported: pass `indices` and `is_fp8_kvcache`, "
            "and no `block_table`, `cache_seqlens` or `causal`"
        )
    for name, tensor, shape in (
        ("q", q, (*q.shape[:3], head_dim_v)),
        ("indices", indices, (*q.shape[:2], indices.shape[-1])),
        ("topk_length", topk_length, q.shape[:1]),
        ("extra_topk_length", extra_topk_length, q.shape[:1]),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{op}: `{name}` must have shape {list(shape)}, got {list(tensor.shape)}"
            )
    out, log_sum_exp = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    extra_indices = extra_indices_in_kvcache
    ops.sparse_attention(
        out.flatten(0, 1),
        q.flatten(0, 1),
        _pages("k_cache", k_cache),
        None,
        indices.flatten(0, 1),
        scale=softmax_scale,
        sinks=attn_sink,
        log_sum_exp=log_sum_exp.flatten(0, 1),
        index_counts=topk_length,
        page_size=k_cache.shape[1],
        extra_cache=None if extra_k_cache is None else _pages("extra_k_cache", extra_k_cache),
        extra_indices=None if extra_indices is None else extra_indices.flatten(0, 1),
        extra_counts=extra_topk_length,
        extra_page_size=0 if extra_k_cache is None else extra_k_cache.shape[1],
    )
    return out, log_sum_exp.mT
