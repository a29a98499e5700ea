"""A back end for latent attention (MLA), at any size and dtype.

Prefill and decode are one pass in the latent space, over the cache alone. So chunks and cached
prefixes need nothing of their own.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder

from tilewright import ops
from tilewright.integrations.vllm.ops._latent import concat_and_cache_mla_cpu

_CACHE_DTYPES = (None, "auto", "bfloat16", "float16")


@dataclass
class Metadata:
    num_actual_tokens: int
    num_decode_tokens: int  # vLLM reads this, and uses it only for context parallelism.
    page_table: Tensor
    query_starts: Tensor
    key_counts: Tensor


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        given = common_attn_metadata
        return Metadata(
            given.num_actual_tokens,
            0,
            given.block_table_tensor,
            given.query_start_loc,
            given.seq_lens,
        )


class Impl(mla_attention.MLACommonImpl):
    def do_kv_cache_update(
        self, latent: Tensor, key: Tensor, cache: Tensor, slots: Tensor, *_: Any
    ) -> None:
        if cache.numel() > 0:
            concat_and_cache_mla_cpu(latent, key.squeeze(1), cache, slots.flatten())

    def forward_mqa(
        self, q: Tensor, cache: Tensor, metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        out, keys = q.new_empty(*q.shape[:2], self.kv_lora_rank), cache.unsqueeze(1)
        ops.paged_attention(
            out,
            q,
            keys,
            keys[..., : self.kv_lora_rank],
            metadata.page_table,
            metadata.query_starts,
            metadata.key_counts,
            scale=self.scale,
            window=layer.sliding_window or 0,
        )
        return out, None


class Backend(mla_attention.MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @classmethod
    def check_request(cls, backend: Any, kv_cache_dtype: str | None) -> None:
        if backend is not None and backend.name not in ("CPU_MLA", "AMX_MLA"):
            raise ValueError(
                f"on a CPU the MLA back end must be CPU_MLA or AMX_MLA, got {backend.name}"
            )
        if kv_cache_dtype not in _CACHE_DTYPES:
            raise ValueError(
                f"latent attention needs a cache that is not quantised, got {kv_cache_dtype}"
            )


def _project(layer: Any, out: Tensor, x: Tensor, is_query: bool) -> None:
    ops.head_linear(out, x, layer.W_UK_T if is_query else layer.W_UV)
    layer._apply_lora_projection(x.transpose(0, 1), out.transpose(0, 1), is_query=is_query)


def _attend(
    layer: Any,
    q: Tensor,
    _latent: Tensor,
    _key: Tensor,
    cache: Tensor,
    metadata: Metadata | None,
    output: Tensor,
    *quantization: Any,
    **others: Any,
) -> Tensor:
    is_split = layer.use_pcp or layer.impl.dcp_world_size > 1
    if is_split or any(each is not None for each in (*quantization, *others.values())):
        raise NotImplementedError("latent attention has no quantised output or context parallelism")
    if metadata is None:  # A run that only measures memory.
        return output.zero_()
    tokens, rank, plain = metadata.num_actual_tokens, layer.kv_lora_rank, layer.qk_nope_head_dim
    query = q.new_empty(tokens, layer.num_heads, layer.head_size)
    _project(layer, query[..., :rank], q[:tokens, :, :plain], is_query=True)
    query[..., rank:] = q[:tokens, :, plain:]
    latent, _ = layer.impl.forward_mqa(query, cache, metadata, layer)
    _project(layer, output[:tokens].unflatten(1, (layer.num_heads, -1)), latent, is_query=False)
    return output


def install() -> None:
    """vLLM's own would split the batch into decode and prefill, and multiply in PyTorch."""
    mla_attention.MLAAttention.forward_impl = _attend
