"""Attention over the positions that the indexer selects."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright import ops
from tilewright.compat.vllm_ascend._layouts import by_page, check_layouts, require


def _starts(layout: str, ends: Tensor | None) -> Tensor | None:
    return pad(ends, (1, 0)) if layout == "TND" and ends is not None else None


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    sparse_block_size: int,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
) -> Tensor:
    """Index m selects `sparse_block_size` positions of the query's sequence, and -1 none."""
    op = "npu_sparse_flash_attention"
    query_lengths, key_lengths = lengths = (actual_seq_lengths_query, actual_seq_lengths_kv)
    check_layouts(
        op, (query, key), lengths, (layout_query, layout_kv), block_table, sparse_mode, "kv"
    )
    for name, tensor, rows in (
        ("value", value, key.shape[:-1]),
        ("key_rope", key_rope, key.shape[:-1]),
        ("query_rope", query_rope, query.shape[:-1]),
        ("sparse_indices", sparse_indices, (*query.shape[:-2], 1)),
    ):
        if tensor is not None:
            require(op, tensor.shape[:-1] == rows, name, f"start as {list(rows)}", tensor.shape)
    if layout_kv == "BSND":  # Each sequence is one page.
        block_table = torch.arange(len(key), device=key.device).unsqueeze(1)
        key_lengths = (
            block_table.new_full((len(key),), key.shape[1]) if key_lengths is None else key_lengths
        )

    out = query.new_empty((*query.shape[:-1], value.shape[-1]))
    ops.sparse_attention(
        out.flatten(0, -3),
        query.flatten(0, -3),
        by_page(key, layout_kv),
        by_page(value, layout_kv),
        sparse_indices.flatten(0, -2),
        scale=scale_value,
        query_rope=None if query_rope is None else query_rope.flatten(0, -3),
        rope_cache=None if key_rope is None else by_page(key_rope, layout_kv),
        page_table=block_table,
        key_counts=None if layout_kv == "TND" else key_lengths,
        key_starts=_starts(layout_kv, key_lengths),
        query_starts=_starts(layout_query, query_lengths),
        query_counts=None if layout_query == "TND" else query_lengths,
        causal=sparse_mode == 3,
        block_size=sparse_block_size,
    )
    return out
