"""Products of rows that are sorted by expert, with `[k, n]` weights. Other rows give zeros."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank, to_int8
from tilewright.compat._scales import require_count

_INT4_X_ZERO = 8  # What the 4-bit product takes from each element of x.


def moe_grouped_matmul(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    split_item: int,
    group_type: int,
    group_list_type: int,
) -> list[Tensor]:
    """`group_list` has rows of (expert, count). The three modes have no effect."""
    check_rank("moe_grouped_matmul", 3, weight=weight)
    if group_list.shape[1:] != (2,):
        raise ValueError(
            "moe_grouped_matmul: `group_list` must have rows of (expert, count), "
            f"got shape {list(group_list.shape)}"
        )
    out = x.new_zeros((len(x), weight.shape[2]))
    ids, counts = group_list.unbind(1)
    ops.grouped_linear(
        out, x, weight, format="columns", ids=ids, counts=counts, stops_at_empty=True
    )
    return [out]


def _hidden(op: str, x: Tensor, x_scale: Tensor, channels: int) -> Tensor:
    check_dtype(op, "x", x, torch.int8)
    check_rank(op, 2, x=x)
    require_count(op, "x_scale", x_scale, len(x))
    return x.new_zeros((len(x), channels // 2), dtype=torch.float32)


def _swiglu(
    hidden: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    x_scale: Tensor,
    ends: Tensor,
    *,
    ids: Tensor | None = None,
    weight_sums: Tensor | None = None,
) -> None:
    ops.grouped_linear(
        hidden,
        x,
        weight,
        scales,
        format="columns",
        code="int4" if weight.dtype is torch.int32 else "int8",
        ids=ids,
        ends=ends,
        x_scales=x_scale,
        weight_sums=weight_sums,
        activation="silu",
        gate="halves",
    )


def _int4_sums(weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """What each sum loses: the product with a row of x's zero, less the bias."""
    experts, depth, _ = weight.shape
    sums = scales.new_empty((experts, scales.shape[-1]))
    ops.grouped_linear(
        sums,
        weight.new_full((depth,), _INT4_X_ZERO, dtype=torch.int8).expand(experts, depth),
        weight,
        scales,
        format="columns",
        code="int4",
        counts=weight.new_ones(experts),
        residual=bias,
        residual_scale=-1.0,
    )
    return sums


def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns SwiGLU's int8 codes, their scales, and a zero. `group_list` has each expert's end.

    An int32 weight has eight 4-bit codes in a word. It multiplies x - 8, has f32 scales in the low
    halves of int64s, and takes `bias`. Otherwise `bias` has no effect, and `offset` never has.
    """
    op = "grouped_matmul_swiglu_quant"
    check_rank(op, 3, weight=weight)
    is_int4 = weight.dtype is torch.int32
    hidden, sums = _hidden(op, x, x_scale, weight.shape[2] * (8 if is_int4 else 1)), None
    if is_int4:
        check_dtype(op, "weight_scale", weight_scale, torch.int64)
        weight_scale = weight_scale[..., None].view(torch.float32)[..., 0]
        sums = _int4_sums(weight, weight_scale, bias)
    _swiglu(hidden, x, weight, weight_scale, x_scale, group_list, weight_sums=sums)
    output, scales = to_int8(hidden)
    return output, scales.flatten(), scales.new_zeros(())


def grouped_matmul_swiglu_quant_weight_nz_tensor_list(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for int8 weights with a tensor for each expert, which are read where they lie."""
    op = "grouped_matmul_swiglu_quant_weight_nz_tensor_list"
    if not weight or len(weight_scale) != len(weight) or group_list.shape != (len(weight),):
        raise ValueError(
            f"{op}: `weight`, `weight_scale` and `group_list` must have an entry for each expert, "
            f"got {len(weight)}, {len(weight_scale)} and shape {list(group_list.shape)}"
        )
    hidden = _hidden(op, x, x_scale, weight[0].shape[-1])
    # An expert's rows are the second of two segments, and the first has no matrix.
    ids = torch.arange(-1, 1, device=x.device)
    for expert, (codes, scales) in enumerate(zip(weight, weight_scale, strict=True)):
        check_dtype(op, "weight", codes, torch.int8)
        ends = group_list[max(expert - 1, 0) : expert + 1]
        _swiglu(hidden, x, codes[None], scales[None], x_scale, ends, ids=ids[-len(ends) :])
    output, output_scale = to_int8(hidden)
    return output, output_scale.flatten(), output_scale.new_zeros(len(x))
