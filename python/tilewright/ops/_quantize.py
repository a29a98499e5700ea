from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Activation, Formula, Gate


@op
def quantize(
    out: Written,
    x: Tensor,
    scales: Written,
    zeros: Written | None = None,
    *,
    static: bool = False,
    group_size: int = 0,
    formula: Formula = "reciprocal",
    min_amax: float = 0.0,
    max_amax: Tensor | None = None,
) -> None:
    """out = the codes for which x ≈ (code - zero) · scale, rounded to nearest even and saturated.

    out is int8, e4m3 or e5m2 `[..., k]`, or uint8 `[..., ⌈k/2⌉]` for 4-bit codes, low half first.
    `scales` has one element, or is `[rows]` or `[rows, groups]`, where rows counts all dimensions
    of x but the last. Groups have `group_size` values, by default ⌈k / groups⌉, and the last may
    be shorter. `zeros` is shaped like `scales`: int32 for int8, or uint8 for 4-bit codes, whose
    zero is otherwise 8.

    Unless they are `static`, both are written. A scale is amax / the largest code, with amax at
    most the f32 `max_amax` and then at least `min_amax`. With `zeros` it is (max - min) / the span
    of the codes. It is rounded to the dtype of `scales` before it is used.
    """


@op
def rms_norm_quantize(
    out: Written,
    x: Tensor,
    scales: Written,
    zeros: Written | None = None,
    *,
    static: bool = False,
    group_size: int = 0,
    formula: Formula = "reciprocal",
    min_amax: float = 0.0,
    max_amax: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    residual_out: Written | None = None,
    rstd: Written | None = None,
) -> None:
    """The bits of `rms_norm` in x's dtype and then `quantize`, in one pass over memory.

    One scale for several rows must be static.
    """


@op
def activate_quantize(
    out: Written,
    x: Tensor,
    scales: Written,
    zeros: Written | None = None,
    *,
    static: bool = False,
    group_size: int = 0,
    formula: Formula = "reciprocal",
    min_amax: float = 0.0,
    max_amax: Tensor | None = None,
    activation: Activation = "identity",
    gate: Gate = "none",
    alpha: float = 1.702,
    limit: float = 7.0,
) -> None:
    """The bits of `activate` and then `quantize`, in one pass over memory.

    One scale for several rows must be static.
    """


@op
def dequantize(
    out: Written,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    group_size: int = 0,
) -> None:
    """out = (codes - zeros) · scales, for int8, e4m3 or e5m2 codes as `quantize` describes them."""
