"""The lightning indexer, in each layout of queries and keys."""

import torch
from torch import Tensor

from tilewright import ops

_RANKS = {"BSND": 4, "TND": 3, "PA_BSND": 4}


def _require(op: str, holds: bool, name: str, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{op}: `{name}` must {expected}, got {got}")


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
    _require(op, layout_query in ("BSND", "TND"), "layout_query", "be BSND or TND", layout_query)
    is_paged = layout_key == "PA_BSND"
    _require(
        op,
        is_paged or layout_key == layout_query,
        "layout_key",
        f"be {layout_query} or PA_BSND",
        layout_key,
    )
    _require(op, sparse_mode in (0, 3), "sparse_mode", "be 0 or 3", sparse_mode)
    _require(op, sparse_count > 0, "sparse_count", "be positive", sparse_count)
    got = "none" if is_paged else "one"
    _require(
        op,
        (block_table is not None) == is_paged,
        "block_table",
        "come with PA_BSND keys, and only then",
        got,
    )
    for name, tensor, layout, given in zip(
        ("query", "key"), (query, key), layouts, lengths, strict=True
    ):
        fits = tensor.ndim == _RANKS[layout] and tensor.numel() > 0
        _require(op, fits, name, f"be {layout} and not empty", tensor.shape)
        _require(
            op,
            layout == "BSND" or given is not None,
            f"actual_seq_lengths_{name}",
            f"be given for {layout}",
            "none",
        )
    _require(op, key.shape[-2] == 1, "key", "have one head", key.shape[-2])
    factors = [("weights", weights, query)]
    if scales is not None:
        factors += [
            ("query_dequant_scale", scales[0], query),
            ("key_dequant_scale", scales[1], key),
        ]
    for name, factor, codes in factors:
        _require(
            op,
            factor.shape == codes.shape[:-1],
            name,
            "have a value for each head of each token",
            factor.shape,
        )
    if layout_query == "BSND":
        requests = len(key if block_table is None else block_table)
        _require(
            op, len(query) == requests, "query", "have a sequence for each of the keys'", len(query)
        )

    def by_page(tensor: Tensor) -> Tensor:
        return (tensor[None] if layout_key == "TND" else tensor).squeeze(2)

    out = query.new_empty((*query.shape[:-2], 1, sparse_count), dtype=torch.int32)
    ops.select_keys(
        out.view(-1, sparse_count),
        query.flatten(0, -3),
        weights.flatten(0, -2),
        by_page(key),
        block_table,
        None if layout_key == "TND" else lengths[1],
        key_ends=lengths[1] if layout_key == "TND" else None,
        query_ends=lengths[0] if layout_query == "TND" else None,
        query_counts=None if layout_query == "TND" else lengths[0],
        causal=sparse_mode == 3,
        query_scales=None if scales is None else scales[0].flatten(0, -2),
        key_scales=None if scales is None else by_page(scales[1]),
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
    _require(op, query.is_floating_point(), "query", "be bfloat16 or float16", query.dtype)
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
    _require(op, query.dtype is torch.int8, "query", "be int8", query.dtype)
    _require(op, query_quant_mode == 0, "query_quant_mode", "be 0", query_quant_mode)
    _require(op, key_quant_mode == 0, "key_quant_mode", "be 0", key_quant_mode)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    tensors, layouts = (query, key, weights), (layout_query, layout_key)
    scales = (query_dequant_scale, key_dequant_scale)
    return _select(op, tensors, scales, lengths, block_table, layouts, sparse_count, sparse_mode)
