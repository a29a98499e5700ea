from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Activation, Gate


@op
def activate(
    out: Written,
    x: Tensor,
    activation: Activation,
    gate: Gate = "none",
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> None:
    """out = f(x) for x and out `[..., n]`; with a gate, out = f(gate) · up for x `[..., 2n]`.

    Without a gate, `out` may be `x`. `swiglu_oai` needs a gate, and alone uses `alpha` and
    `limit`: g σ(alpha g) (clamp(up, ±limit) + 1), with g = min(gate, limit).
    """
