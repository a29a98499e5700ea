"""Layers of experts. `w1` and `w13` hold each expert's gates and ups, and `w2` its way down."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank, choose
from tilewright.compat._scales import require_count
from tilewright.compat.vllm_cpu._isa_hints import check_isa_hint
from tilewright.compat.vllm_cpu._linear import check_block_size

# For each `moe_comp_method`: the weights' codes and dtypes, and what inputs are quantised to.
_METHODS: dict[int, tuple[ops.WeightCode, tuple[torch.dtype, ...], ops.InputCode]] = {
    0: ("float", (torch.bfloat16, torch.float16, torch.float32), "none"),
    1: ("int8", (torch.int8,), "int8"),
    2: ("e4m3", (torch.float8_e4m3fn,), "none"),
    3: ("uint4", (torch.uint8,), "int8"),
    4: ("e2m1", (torch.uint8,), "none"),
}
_ACTS: dict[str, tuple[ops.Activation, ops.Gate]] = {
    "silu": ("silu", "halves"),
    "gelu": ("gelu", "halves"),
    "gelu_tanh": ("gelu_tanh", "halves"),
    "swigluoai": ("swiglu_oai", "interleaved"),
}
_ACTIVATION_KINDS: dict[int, ops.Activation] = {0: "silu", 1: "swiglu_oai", 2: "silu"}
_MXFP4_GROUP = 32


def prepack_moe_weight(weight: Tensor, packed_weight: Tensor, isa: str) -> None:
    check_isa_hint("prepack_moe_weight", "isa", isa)
    ops.pack_weight(packed_weight, weight)


def cpu_fused_moe(
    output: Tensor,
    input: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_id: Tensor,
    skip_weighted: bool,
    act: str,
    isa: str,
) -> None:
    """For weights from `prepack_moe_weight`. `skip_weighted` takes each route's weight as 1."""
    check_isa_hint("cpu_fused_moe", "isa", isa)
    activation, gate = choose("cpu_fused_moe", "act", act, _ACTS)
    ops.mix_experts(
        output,
        input,
        topk_id,
        None if skip_weighted else topk_weights,
        up_codes=w13,
        up_bias=w13_bias,
        down_codes=w2,
        down_bias=w2_bias,
        format="packed",
        activation=activation,
        gate=gate,
    )


def _by_channel(name: str, scales: Tensor, weight: Tensor) -> Tensor:
    require_count("fused_experts_cpu", name, scales, weight.shape[:2].numel())
    return scales.reshape(weight.shape[:2])


def fused_experts_into(
    out: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    is_vnni: bool,
    **activation: Any,
) -> None:
    """`fused_experts_cpu` with an `out`, and the activation's keywords of `ops.mix_experts`."""
    op = "fused_experts_cpu"
    code, dtypes, x_code = choose(op, "moe_comp_method", moe_comp_method, _METHODS)
    check_dtype(op, "w1", w1, *dtypes)
    check_dtype(op, "w2", w2, *dtypes)
    channels_per_scale, group_size = 0, _MXFP4_GROUP if code == "e2m1" else 0
    if code == "e4m3":
        channels_per_scale, group_size = check_block_size(op, block_size)
    elif block_size is not None:
        raise ValueError(f"{op}: `block_size` must be None but for fp8, got {list(block_size)}")
    if code == "uint4" and not is_vnni:
        raise ValueError(f"{op}: `is_vnni` must be true for int4, got false")
    if code != "float" and (w1_scale is None or w2_scale is None):
        raise ValueError(f"{op}: `w1_scale` and `w2_scale` must come with quantised weights")
    if code == "int8" and w1_scale is not None and w2_scale is not None:
        w1_scale = _by_channel("w1_scale", w1_scale, w1)
        w2_scale = _by_channel("w2_scale", w2_scale, w2)
    ops.mix_experts(
        out,
        hidden_states,
        topk_ids,
        topk_weights,
        up_codes=w1,
        up_scales=w1_scale,
        up_zeros=w1_zero,
        up_bias=w1_bias,
        down_codes=w2,
        down_scales=w2_scale,
        down_zeros=w2_zero,
        down_bias=w2_bias,
        format="packed" if is_vnni else "rows",
        code=code,
        group_size=group_size,
        channels_per_scale=channels_per_scale,
        x_code=x_code,
        **activation,
    )


def fused_experts_cpu(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    block_size: Sequence[int] | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    alpha: float | None,
    limit: float | None,
    is_vnni: bool,
) -> Tensor:
    """The methods are 0 floats, 1 int8 W8A8, 2 block fp8, 3 int4 W4A8 and 4 MXFP4.

    Gates are SiLU on halves, or with both `alpha` and `limit` SwiGLU-OAI and interleaved.
    """
    activation: dict[str, Any] = {}
    if alpha is not None and limit is not None:
        activation = {
            "activation": "swiglu_oai",
            "gate": "interleaved",
            "alpha": alpha,
            "limit": limit,
        }
    out = hidden_states if inplace else hidden_states.new_empty(hidden_states.shape)
    fused_experts_into(
        out,
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        moe_comp_method,
        w1_scale,
        w2_scale,
        w1_zero,
        w2_zero,
        block_size,
        w1_bias,
        w2_bias,
        is_vnni,
        **activation,
    )
    return out


def _split_packed(
    name: str, packed: Tensor, channels: int, depth: int, group_size: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and bias in each row of PyTorch's portable packing of 4-bit weights."""
    op = "dynamic_4bit_int_moe"
    check_rank(op, 2, **{name: packed})
    check_dtype(op, name, packed, torch.float32)
    size = depth if group_size == -1 else group_size
    if min(size, channels, depth) < 1 or depth % size or depth % 2:
        raise ValueError(
            f"{op}: `group_size` must be -1 or divide an even number of inputs, "
            f"got {group_size} for {channels} channels of {depth}"
        )
    code_count, scale_count = channels * depth // 2, channels * depth // size
    end = code_count + scale_count
    if packed.shape[1] not in (end, end + channels):
        raise ValueError(
            f"{op}: `{name}` must have {end} values for each expert, or {end + channels} with a "
            f"bias, got {packed.shape[1]}"
        )
    codes = packed[:, :code_count].unflatten(1, (channels, -1))
    return (
        codes if codes.is_cpu else codes.to(torch.uint8),
        packed[:, code_count:end].unflatten(1, (channels, -1)),
        packed[:, end:] if packed.shape[1] > end else None,
    )


def dynamic_4bit_int_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13_packed: Tensor,
    w2_packed: Tensor,
    hidden_size: int,
    intermediate_size: int,
    group_size: int,
    apply_router_weight_on_input: bool,
    activation_kind: int,
) -> Tensor:
    """For experts from `aten::_dyn_quant_pack_4bit_weight`. `activation_kind` 1 is SwiGLU-OAI."""
    activation = choose(
        "dynamic_4bit_int_moe", "activation_kind", activation_kind, _ACTIVATION_KINDS
    )
    up = _split_packed("w13_packed", w13_packed, 2 * intermediate_size, hidden_size, group_size)
    down = _split_packed("w2_packed", w2_packed, hidden_size, intermediate_size, group_size)
    out = x.new_empty(x.shape)
    ops.mix_experts(
        out,
        x,
        topk_ids,
        topk_weights,
        up_codes=up[0],
        up_scales=up[1],
        up_bias=up[2],
        down_codes=down[0],
        down_scales=down[1],
        down_bias=down[2],
        code="uint4",
        activation=activation,
        weighs_inputs=apply_router_weight_on_input,
    )
    return out
