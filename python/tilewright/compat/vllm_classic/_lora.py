"""LoRA, with an adapter for each row or, unless `batches` is -1, for each segment of rows."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._lora import adapter_stack


def _groups(
    op: str,
    x: Tensor,
    starts: Tensor | None,
    lengths: Tensor | None,
    indices: Tensor | None,
    batches: int,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The ids, counts and starts. Callers keep them in longer buffers."""

    def first(count: int, name: str, tensor: Tensor | None) -> Tensor:
        if tensor is None or tensor.ndim != 1 or len(tensor) < count:
            got = None if tensor is None else f"shape {list(tensor.shape)}"
            raise ValueError(f"{op}: `{name}` must have {count} or more entries, got {got}")
        return tensor[:count]

    if batches < -1:
        raise ValueError(f"{op}: `batches` must be 0 or more, or -1, got {batches}")
    if batches == -1:
        return first(len(x), "lora_indices_tensor", indices), None, None
    return (
        first(batches, "lora_indices_tensor", indices),
        first(batches, "seq_len_tensor", lengths),
        first(batches, "b_seq_start_loc", starts),
    )


def sbgmv_shrink(
    x: Tensor,
    w_t_all: Tensor,
    y: Tensor,
    b_seq_start_loc: Tensor | None = None,
    seq_len_tensor: Tensor | None = None,
    lora_indices_tensor: Tensor | None = None,
    batches: int = -1,
    max_seq_length: int = -1,
    token_nums: int = -1,
    scale: float = 1.0,
) -> Tensor:
    """y = scale · x · wᵀ, in the rows that have an adapter. Returns y."""
    op = "sbgmv_shrink"
    ids, counts, starts = _groups(
        op, x, b_seq_start_loc, seq_len_tensor, lora_indices_tensor, batches
    )
    weight = adapter_stack(op, "w_t_all", w_t_all)
    ops.grouped_linear(y, x, weight, ids=ids, counts=counts, starts=starts, product_scale=scale)
    return y


def sbgmv_expand(
    x: Tensor,
    w_t_all: Tensor,
    y: Tensor,
    b_seq_start_loc: Tensor | None = None,
    seq_len_tensor: Tensor | None = None,
    lora_indices_tensor: Tensor | None = None,
    batches: int = -1,
    max_seq_length: int = -1,
    token_nums: int = -1,
    add_input: bool = True,
) -> Tensor:
    """y += x · wᵀ, or without `add_input` y = x · wᵀ. An f32 x is rounded to w's dtype first."""
    op = "sbgmv_expand"
    ids, counts, starts = _groups(
        op, x, b_seq_start_loc, seq_len_tensor, lora_indices_tensor, batches
    )
    ops.grouped_linear(
        y,
        x.to(w_t_all.dtype) if x.dtype is torch.float32 else x,
        adapter_stack(op, "w_t_all", w_t_all),
        ids=ids,
        counts=counts,
        starts=starts,
        residual=y if add_input else None,
    )
    return y
