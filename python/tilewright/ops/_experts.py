from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Activation, Gate, InputCode, WeightCode, WeightFormat


@op
def mix_experts(
    out: Written,
    x: Tensor,
    ids: Tensor,
    route_weights: Tensor | None = None,
    *,
    up_codes: Tensor | None = None,
    up_scales: Tensor | None = None,
    up_zeros: Tensor | None = None,
    up_global_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_codes: Tensor | None = None,
    down_scales: Tensor | None = None,
    down_zeros: Tensor | None = None,
    down_global_scale: Tensor | None = None,
    down_bias: Tensor | None = None,
    format: WeightFormat = "rows",
    code: WeightCode = "float",
    group_size: int = 0,
    channels_per_scale: int = 0,
    zero: int = -1,
    x_code: InputCode = "none",
    x_group_size: int = 0,
    activation: Activation = "silu",
    gate: Gate = "halves",
    alpha: float = 1.702,
    limit: float = 7.0,
    weighs_inputs: bool = False,
    first_expert: int = -1,
    residual: Tensor | None = None,
) -> None:
    """out[t] = Σ_j route_weights[t, j] · down[e](activation(up[e](x[t]))) + residual[t].

    x and out are `[tokens, k]`, and out may be x or `residual`. e is `ids[t, j]`, and a negative
    one adds nothing. `up_codes` and `down_codes` are required. They and the tensors after them are
    stacks, as for `grouped_linear`. The activation is rounded to x's dtype.

    `x_code` quantises the input of each projection, with a scale for each row or for each
    `x_group_size` inputs. `weighs_inputs` has `route_weights` multiply x, and not the results. In a
    shard, expert i has the id `first_expert + i`, and any other id adds nothing.
    """
