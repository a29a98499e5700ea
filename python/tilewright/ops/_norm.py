from torch import Tensor

from tilewright.ops._define import Written, op


@op
def rms_norm(
    out: Written,
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    residual_out: Written | None = None,
    rstd: Written | None = None,
) -> None:
    """out = z · r · (weight + weight_offset) + bias, over the last dimension.

    z = x + residual_scale · residual, rounded to x's dtype, and r = 1 / √(mean(z²) + eps).
    `residual_out` receives z and may be `residual`. `rstd`, f32 `[...]` or `[..., 1]`, receives r.
    `out` may be `x`. An absent weight is 1; Gemma's norms have a `weight_offset` of 1.

    Tensors have x's dtype, but an f32 `x` may have a 16-bit `out`, for an f32 residual stream.
    """
