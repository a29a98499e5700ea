"""Machete, whose prepacked layout is private, and so is our fastest one."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank, product
from tilewright.compat.vllm_classic._scalar_type import AnyScalarType, code_of_type

_SCHEDULE = "auto"


def _as_packed(b_q: Tensor) -> Tensor:
    """The same memory with a row for each channel: `b_q` has to keep the checkpoint's shape."""
    return b_q.view(b_q.shape[1], b_q.shape[0])


def machete_supported_schedules(b_type: AnyScalarType) -> list[str]:
    code_of_type("machete_supported_schedules", "b_type", b_type)
    return [_SCHEDULE]


def machete_prepack_B(b_q_weight: Tensor, b_type: AnyScalarType) -> Tensor:  # noqa: N802
    """`b_q_weight` is packed as GPTQ's, with any strides."""
    op = "machete_prepack_B"
    check_rank(op, 2, b_q_weight=b_q_weight)
    check_dtype(op, "b_q_weight", b_q_weight, torch.int32)
    code = code_of_type(op, "b_type", b_type)
    out = b_q_weight.new_empty(b_q_weight.shape)
    ops.repack_weight(_as_packed(out), b_q_weight.t().contiguous(), code=code)
    return out


def machete_gemm(
    a: Tensor,
    b_q: Tensor,
    b_type: AnyScalarType,
    b_scales: Tensor | None = None,
    b_zeros: Tensor | None = None,
    b_group_size: int | None = None,
    c: Tensor | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    schedule: str | None = None,
) -> Tensor:
    """alpha · a · ((code - bias) · b_scales + b_zeros) + beta · c. The defaults are 1 and 0."""
    op = "machete_gemm"
    check_rank(op, 2, b_q=b_q)
    if not b_q.is_contiguous():
        raise ValueError(f"{op}: `b_q` must be from machete_prepack_B, got strides {b_q.stride()}")
    if schedule not in (None, _SCHEDULE):
        raise ValueError(f"{op}: `schedule` must be None or {_SCHEDULE!r}, got {schedule!r}")
    if beta and c is None:
        raise ValueError(f"{op}: `c` must come with a `beta` of {beta}, got None")
    one_group = b_group_size in (None, -1) or (b_scales is None and b_zeros is None)
    return product(
        a,
        b_q.shape[1],
        a.dtype,
        _as_packed(b_q),
        None if b_scales is None else b_scales.t(),
        format="packed",
        code=code_of_type(op, "b_type", b_type),
        zero=b_type.bias,
        offsets=None if b_zeros is None else b_zeros.t(),
        group_size=a.shape[-1] if one_group else b_group_size,
        product_scale=1.0 if alpha is None else alpha,
        residual=c if beta else None,
        residual_scale=beta or 1.0,
    )
