from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Formula, Scoring


@op
def route_tokens(
    weights: Written,
    ids: Written,
    logits: Tensor,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_top: int = 1,
    renormalize: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
    scores: Written | None = None,
) -> None:
    """ids `[..., routes]` = the best experts for logits `[..., experts]`; weights = their scores.

    Experts are ranked by score + `bias`, best first and the lower id first in a tie. They form
    `groups` equal runs, each as good as the sum of its best `group_top` (1 or 2), and only the best
    `kept_groups` can be chosen from. NaN counts as the lowest logit.

    `renormalize` divides a token's weights by their sum + `eps`, and `scale` then multiplies them.
    The f32 `scores` receives those of all experts.
    """


@op
def sort_routes(
    order: Written,
    ids: Tensor,
    experts: int,
    *,
    first_expert: int = -1,
    capacity: int = 0,
    block_size: int = 1,
    padding: int = -1,
    positions: Written | None = None,
    ends: Written | None = None,
    counts: Written | None = None,
    active: Written | None = None,
    block_experts: Written | None = None,
    total: Written | None = None,
) -> None:
    """order[position] = route, an index into the flattened ids, sorted by expert and then by route.

    A negative id gets no position. With `first_expert`, neither does an id outside the `experts`
    from there on; without it, a larger id is an error. With `capacity`, each expert has that many
    positions, and its later routes get none. Its positions are padded to a multiple of
    `block_size`, and `order` holds `padding` where there is no route.

    `positions`, shaped like ids, gets each route's position or -1. `ends` gets where each expert's
    positions end, and `counts` its routes before any are dropped. `active`, `[experts or more, 2]`,
    gets (id, count) for each expert with a route, then zeros. `block_experts` gets the id that owns
    each block, and `total` the number of positions. It and `order` are left as they are past those.
    """


@op
def unsort_routes(
    ids: Written, order: Tensor, block_experts: Tensor, total: Tensor, block_size: int
) -> None:
    """ids[order[position]] = block_experts[position // block_size], for the first total positions.

    An entry of `order` that is no index into the flattened ids is padding. The others are distinct.
    Ids that no entry names are left as they are.
    """


@op
def permute_rows(out: Written, x: Tensor, order: Tensor, routes: int = 1) -> None:
    """out[position] = x[order[position] // routes], or zeros where `order` is negative."""


@op
def permute_quantize(
    out: Written,
    x: Tensor,
    order: Tensor,
    routes: int,
    scales: Written,
    zeros: Written | None = None,
    *,
    static: bool = False,
    group_size: int = 0,
    formula: Formula = "reciprocal",
    min_amax: float = 0.0,
    max_amax: Tensor | None = None,
    factors: Tensor | None = None,
    offset: Tensor | None = None,
    ids: Tensor | None = None,
    first_expert: int = 0,
) -> None:
    """`permute_rows`, then x · factors + offset in f32, then `quantize`, in one pass over memory.

    The f32 `factors` has one element or is `[1, k]`. With `ids` `[tokens, routes]` it is
    `[experts, k]`, and a route takes row id - `first_expert`. `offset` is one f32. Rows of zeros
    stay zeros. One scale for several rows must be static.
    """


@op
def combine_routes(
    out: Written, rows: Tensor, positions: Tensor, weights: Tensor | None = None
) -> None:
    """out[t] = Σ weights[t, j] · rows[positions[t, j]], summed in f32 in the order of j.

    A negative position adds nothing. Absent weights are 1.
    """
