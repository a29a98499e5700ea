from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Activation, Gate, WeightCode, WeightFormat


@op
def grouped_linear(
    out: Written,
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    format: WeightFormat = "rows",
    code: WeightCode = "float",
    group_size: int = 0,
    channels_per_scale: int = 0,
    zero: int = -1,
    offsets: Tensor | None = None,
    groups: Tensor | None = None,
    order: Tensor | None = None,
    table: Tensor | None = None,
    global_scale: Tensor | None = None,
    ids: Tensor | None = None,
    ends: Tensor | None = None,
    counts: Tensor | None = None,
    starts: Tensor | None = None,
    stops_at_empty: bool = False,
    bias: Tensor | None = None,
    x_scales: Tensor | None = None,
    x_group_size: int = 0,
    weight_sums: Tensor | None = None,
    product_scale: float = 1.0,
    activation: Activation = "identity",
    gate: Gate = "none",
    alpha: float = 1.702,
    limit: float = 7.0,
    row_weights: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
) -> None:
    """`quantized_linear`, with a matrix from a stack for each row, times `row_weights`.

    The weight's tensors, `bias` and the f32 `weight_sums` have the matrices as one more dimension
    in front. With the code "float", `codes` are the weights, and x has their dtype or is f32.
    `row_weights` multiply the activation, before the residual is added.

    `ids` alone are `[tokens]` or `[tokens, routes]`, with a matrix for each row of `out`. x then
    has as many rows, or one for each token. Or `ends`, or `counts` with optional `starts`, cut the
    rows into segments, and `ids` names their matrices, by default 0, 1, 2 and so on. With
    `stops_at_empty`, the first count of 0 or less ends the segments. A row with a negative id, or
    in no segment, is left as it is.
    """


@op
def add_lora(
    out: Written,
    x: Tensor,
    shrink: Tensor,
    expand: Tensor,
    ids: Tensor | None = None,
    *,
    ends: Tensor | None = None,
    counts: Tensor | None = None,
    starts: Tensor | None = None,
    stops_at_empty: bool = False,
    scale: float = 1.0,
) -> None:
    """out[i] += scale · (x[i] · shrink[id]ᵀ) · expand[id]ᵀ, with ids as for `grouped_linear`.

    `shrink` is `[adapters, rank, k]` and `expand` is `[adapters, n, rank]`, both in x's dtype. The
    scaled inner product is rounded to that. `out` has any float dtype, and may be a column slice.
    """
