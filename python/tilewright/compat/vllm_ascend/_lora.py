"""LoRA, with an adapter for each row (bgmv) or for each run of rows (sgmv). Only y is written."""

from torch import Tensor

from tilewright import ops
from tilewright.compat._lora import adapter_stack
from tilewright.compat._quantized import check_rank


def _expand(
    op: str,
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    counts: Tensor | None,
    y: Tensor,
    offset: int,
    size: int,
) -> Tensor:
    check_rank(op, 2, y=y)
    if offset < 0 or size < 0 or offset + size > y.shape[1]:
        raise ValueError(
            f"{op}: `slice_offset` and `slice_size` must stay within the {y.shape[1]} columns of "
            f"`y`, got {offset} and {size}"
        )
    out = y[:, offset : offset + size]
    ops.grouped_linear(
        out, x, adapter_stack(op, "weight", weight), ids=ids, counts=counts, residual=out
    )
    return y


def bgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    """y = scale · x · weightᵀ, in the rows that have an adapter."""
    stack = adapter_stack("bgmv_shrink", "weight", weight)
    ops.grouped_linear(y, x, stack, ids=indices, product_scale=scale)


def bgmv_expand(
    x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, slice_offset: int, slice_size: int
) -> Tensor:
    """Adds x · weightᵀ to a slice of y's columns, and returns y."""
    return _expand("bgmv_expand", x, weight, indices, None, y, slice_offset, slice_size)


def sgmv_shrink(
    x: Tensor, weight: Tensor, lora_indices: Tensor, seq_len: Tensor, y: Tensor, scale: float
) -> None:
    stack = adapter_stack("sgmv_shrink", "weight", weight)
    ops.grouped_linear(y, x, stack, ids=lora_indices, counts=seq_len, product_scale=scale)


def sgmv_expand(
    x: Tensor,
    weight: Tensor,
    lora_indices: Tensor,
    seq_len: Tensor,
    y: Tensor,
    slice_offset: int,
    slice_size: int,
) -> Tensor:
    return _expand("sgmv_expand", x, weight, lora_indices, seq_len, y, slice_offset, slice_size)
