"""The lightning indexer, in each layout of queries and keys."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat.vllm_ascend._layouts import by_page, check_layouts, require


def _select(
    op: str,
    tensors: tuple[Tensor, Tensor, Tensor],
    scales: tuple[Tensor, Tensor] | None,
    lengths: tuple[Tensor | None, Tensor | None],
    block_table: Tensor | None,
    layouts: tuple[str, str],
    sparse_count: int,
    sparse_mode: int,
) -> Tensor:
    query, key, weights = tensors
    layout_query, layout_key = layouts
    check_layouts(op, (query, key), lengths, layouts, block_table, sparse_mode, "key")
    require(op, sparse_count > 0, "sparse_count", "be positive", sparse_count)
    factors = [("weights", weights, query)]
    if scales is not None:
        factors += [
            ("query_dequant_scale", scales[0], query),
            ("key_dequant_scale", scales[1], key),
        ]
    for name, factor, codes in factors:
        require(
            op,
            factor.shape == codes.shape[:-1],
            name,
            "have a value for each head of each token",
            factor.shape,
        )
    out = query.new_empty((*query.shape[:-2], 1, sparse_count), dtype=torch.int32)
    ops.select_keys(
        out.view(-1, sparse_count),
        query.flatten(0, -3),
        weights.flatten(0, -2),
        by_page(key, layout_key),
        block_table,
        None if layout_key == "TND" else lengths[1],
        key_ends=lengths[1] if layout_key == "TND" else None,
        query_ends=lengths[0] if layout_query == "TND" else None,
        query_counts=None if layout_query == "TND" else lengths[0],
        causal=sparse_mode == 3,
        query_scales=None if scales is None else scales[0].flatten(0, -2),
        key_scales=None if scales is None else by_page(scales[1], layout_key),
    )
    return out


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Tensor:
    """Returns the positions of each query's best keys, by descending score and then -1."""
    op = "npu_lightning_indexer"
    require(op, query.is_floating_point(), "query", "be bfloat16 or float16", query.dtype)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    tensors, layouts = (query, key, weights), (layout_query, layout_key)
    return _select(op, tensors, None, lengths, block_table, layouts, sparse_count, sparse_mode)


def npu_lightning_indexer_quant(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Tensor:
    """The same for int8 queries and keys, with a scale for each head of each token."""
    op = "npu_lightning_indexer_quant"
    require(op, query.dtype is torch.int8, "query", "be int8", query.dtype)
    require(op, query_quant_mode == 0, "query_quant_mode", "be 0", query_quant_mode)
    require(op, key_quant_mode == 0, "key_quant_mode", "be 0", key_quant_mode)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    tensors, layouts = (query, key, weights), (layout_query, layout_key)
    scales = (query_dequant_scale, key_dequant_scale)
    return _select(op, tensors, scales, lengths, block_table, layouts, sparse_count, sparse_mode)
