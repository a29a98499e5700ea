"""Choosing experts and sorting rows by them. What an op leaves unwritten is 0, or -1 for a row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_rank, choose
from tilewright.compat._scales import require_count

_SCORINGS: dict[int, ops.Scoring] = {0: "softmax", 1: "sigmoid"}
_FLAGS = {0: False, 1: True}
_COUNT_FORMS = {0: "ends", 1: "counts", 2: "active"}
_QUANT_MODES = {-1: "copy", 0: "static", 1: "dynamic"}
_INIT = "npu_moe_init_routing_custom"


def moe_gating_top_k(
    x: Tensor,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    bias_opt: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, the experts, and with `out_flag` all scores. Sigmoid always renorms."""
    op = "moe_gating_top_k"
    scoring = choose(op, "norm_type", norm_type, _SCORINGS)
    renormalize = choose(op, "renorm", renorm, _FLAGS) or scoring == "sigmoid"
    if k < 1:
        raise ValueError(f"{op}: `k` must be positive, got {k}")
    y = x.new_empty((*x.shape[:-1], k))
    expert_idx = torch.empty_like(y, dtype=torch.int32)
    out = (x.new_empty if out_flag else x.new_zeros)(x.shape, dtype=torch.float32)
    ops.route_tokens(
        y,
        expert_idx,
        x,
        scoring=scoring,
        bias=bias_opt,
        groups=group_count,
        kept_groups=k_group,
        group_top=choose(op, "group_select_mode", group_select_mode, {0: 1, 1: 2}),
        renormalize=renormalize,
        eps=eps if renormalize else 0.0,
        scale=routed_scaling_factor,
        scores=out if out_flag else None,
    )
    return y, expert_idx, out


def _require(holds: bool, name: str, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{_INIT}: `{name}` must {expected}, got {got}")


def _expanded(
    x: Tensor,
    ids: Tensor,
    order: Tensor,
    mode: str,
    scale: Tensor | None,
    offset: Tensor | None,
    experts: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """The rows of x in `order`, and their scales."""
    routes, (low, high) = ids.shape[1], experts
    _require(
        (offset is not None) == (mode == "static"), "offset", "come with `quant_mode` 0 alone", mode
    )
    out = x.new_empty((len(order), x.shape[1]), dtype=x.dtype if mode == "copy" else torch.int8)
    scales = x.new_zeros(len(order), dtype=torch.float32)
    if mode == "copy":
        ops.permute_rows(out, x, order, routes)
        if scale is not None:
            require_count(_INIT, "scale", scale, len(x))
            ops.permute_rows(scales[:, None], scale.reshape(len(x), 1), order, routes)
    elif mode == "static":
        _require(scale is not None, "scale", "come with `quant_mode` 0", None)
        require_count(_INIT, "scale", scale, 1)
        one = scales.new_ones(1)
        ops.permute_quantize(out, x, order, routes, one, static=True, factors=scale, offset=offset)
    else:
        rows = 1 if scale is None or scale.ndim != 2 else len(scale)
        _require(rows in (1, high - low), "scale", "have one row, or one for each expert", rows)
        ops.permute_quantize(
            out,
            x,
            order,
            routes,
            scales,
            formula="divide",
            factors=scale,
            ids=ids if rows > 1 else None,
            first_expert=low if rows > 1 else 0,
        )
    return out, scales


def npu_moe_init_routing_custom(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = 0,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns x's rows sorted by expert, the row indices, the counts and the scales."""
    drops = choose(_INIT, "drop_pad_mode", drop_pad_mode, _FLAGS)
    gathers = choose(_INIT, "row_idx_type", row_idx_type, _FLAGS)
    form = choose(_INIT, "expert_tokens_num_type", expert_tokens_num_type, _COUNT_FORMS)
    mode = choose(_INIT, "quant_mode", quant_mode, _QUANT_MODES)
    check_rank(_INIT, 2, x=x, expert_idx=expert_idx)
    _require(len(expert_idx) == len(x), "expert_idx", "have a row for each of `x`", len(expert_idx))
    _require(expert_num > 0, "expert_num", "be positive", expert_num)
    _require(active_num >= -1, "active_num", "be 0 or more, or -1", active_num)
    bounds = list(active_expert_range) or [0, expert_num]
    is_range = len(bounds) == 2 and 0 <= bounds[0] < bounds[1] <= expert_num
    _require(is_range, "active_expert_range", "be two ascending ids within `expert_num`", bounds)
    low, high = bounds
    wanted = form if expert_tokens_num_flag else None
    if drops:
        _require(expert_capacity > 0, "expert_capacity", "be positive", expert_capacity)
        _require(high - low == expert_num, "active_expert_range", "be whole to drop", bounds)
        _require(not gathers, "row_idx_type", "be 0 to drop", row_idx_type)
        _require(
            wanted in (None, "counts"),
            "expert_tokens_num_type",
            "be 1 to drop",
            expert_tokens_num_type,
        )

    rows = expert_num * expert_capacity if drops else expert_idx.numel()
    order = x.new_full((rows,), -1, dtype=torch.int32)
    positions = order.new_empty(expert_idx.shape)
    counts = x.new_zeros((expert_num, 2) if form == "active" else (high - low,), dtype=torch.int64)
    ops.sort_routes(
        order,
        expert_idx,
        high - low,
        first_expert=low,
        capacity=expert_capacity if drops else 0,
        positions=None if gathers else positions,
        ends=counts if wanted == "ends" else None,
        counts=counts if wanted == "counts" else None,
        active=counts if wanted == "active" else None,
    )
    kept = order if drops or active_num <= 0 else order[:active_num]
    out, scales = _expanded(x, expert_idx, kept, mode, scale, offset, (low, high))
    if drops:
        out = out.unflatten(0, (expert_num, expert_capacity))
    return out, order if gathers else positions.flatten(), counts, scales
