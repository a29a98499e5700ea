from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Activation, Gate, WeightCode, WeightFormat

SCALE_TILE = 32
"""The channels whose scales and zeros `repack_weight` keeps together."""


@op
def quantized_linear(
    out: Written,
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    format: WeightFormat = "rows",
    code: WeightCode = "int8",
    group_size: int = 0,
    channels_per_scale: int = 0,
    zero: int = -1,
    offsets: Tensor | None = None,
    groups: Tensor | None = None,
    order: Tensor | None = None,
    table: Tensor | None = None,
    global_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_scales: Tensor | None = None,
    x_group_size: int = 0,
    x_zeros: Tensor | None = None,
    weight_sums: Tensor | None = None,
    product_scale: float = 1.0,
    activation: Activation = "identity",
    gate: Gate = "none",
    alpha: float = 1.702,
    limit: float = 7.0,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
) -> None:
    """out = activation(product_scale · x · weightᵀ + bias) + residual_scale · residual.

    `codes` to `global_scale` describe the `[n, k]` weight, as docs/weights.md sets out. x is
    `[..., k]`: floats, or int8 or e4m3 with f32 `x_scales`. out is `[..., n]`, or `[..., n/2]` with
    a gate, and may be `residual`. Groups of x have `x_group_size` inputs, by default k / groups.

    `weight_sums` `[n]` is what each channel loses for each unit of the int32 `x_zeros`, or once if
    those are absent: int32 sums of codes, or f32 sums of weights.
    """


@op
def dequantize_weight(
    out: Written,
    codes: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    format: WeightFormat = "rows",
    code: WeightCode = "int8",
    group_size: int = 0,
    channels_per_scale: int = 0,
    zero: int = -1,
    offsets: Tensor | None = None,
    groups: Tensor | None = None,
    order: Tensor | None = None,
    table: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> None:
    """out `[n, k]` = the weight, with inputs in their stored order, so without `order`.

    Either dimension of `out` may be the dense one.
    """


@op
def repack_weight(
    out: Written,
    codes: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    format: WeightFormat = "rows",
    code: WeightCode = "int8",
    group_size: int = 0,
    channels_per_scale: int = 0,
    zero: int = -1,
    offsets: Tensor | None = None,
    groups: Tensor | None = None,
    order: Tensor | None = None,
    table: Tensor | None = None,
    global_scale: Tensor | None = None,
    out_format: WeightFormat = "packed",
    scales_out: Written | None = None,
    zeros_out: Written | None = None,
) -> None:
    """Move the codes to `out`, in `out_format`: rows, packed, gptq or marlin.

    With `order`, input i of `out` is input `order[i]` of `codes`. `scales_out`, in the dtype of
    `scales`, and the uint8 `zeros_out` are `[⌈n/32⌉, groups, 32]`: what "packed" reads fastest.
    `group_size` has no effect. All tensors may be stacks, with one more dimension in front.
    """
