"""Routing in plain float64 and Python, and random routes for the tests of the expert ops."""

import math

import torch

from harness import assert_rounded
from references import exact


def random_ids(tokens, routes, experts, skewed=False, dtype=torch.int32):
    """With -1 among them, and experts that a token has twice. Skewed, the last ones are rare."""
    draws = torch.rand(tokens, routes) ** (6 if skewed else 1)
    ids = (draws * experts).to(dtype).clamp(max=experts - 1)
    return ids.masked_fill(torch.rand(ids.shape) < 0.1, -1)


def _best(keys, count):
    """The indices of the greatest, and whether f32 arithmetic could rank them otherwise."""
    values, order = keys.sort(descending=True, stable=True)
    gaps = -values[..., : count + 1].diff()
    unsure = (gaps > 0) & (gaps < 2e-6 * values[..., :1].abs())
    return order[..., :count], unsure.any(-1)


def assert_routed(
    weights,
    ids,
    logits,
    scoring="softmax",
    bias=None,
    groups=1,
    kept_groups=1,
    group_top=1,
    renormalize=False,
    eps=0.0,
    scale=1.0,
    scores=None,
):
    expected = exact(logits).softmax(-1) if scoring == "softmax" else exact(logits).sigmoid()
    keys = (expected + (0 if bias is None else exact(bias))).unflatten(-1, (groups, -1))
    kept, unsure_of_groups = _best(keys.topk(group_top).values.sum(-1), kept_groups)
    is_kept = torch.zeros(keys.shape[:-1], dtype=torch.bool).scatter(-1, kept, True)
    chosen, unsure = _best(keys.where(is_kept[..., None], -math.inf).flatten(-2), ids.shape[-1])
    wrong = (ids != chosen).any(-1)
    assert not (wrong & ~unsure & ~unsure_of_groups).any()
    assert wrong.sum() <= 1 + wrong.numel() // 20
    own = expected.gather(-1, ids.long())
    own = own / (own.sum(-1, keepdim=True) + eps) if renormalize else own
    assert_rounded(weights, own * scale, slack=4e-6 * (own * scale).abs())
    if scores is not None:
        assert_rounded(scores, expected, slack=4e-6 * expected)


def sorted_routes(ids, experts, first_expert=-1, capacity=0, block_size=1, padding=-1):
    """Every output of `sort_routes`, as a list."""
    first = max(first_expert, 0)
    routes_of = {first + expert: [] for expert in range(experts)}
    for route, id in enumerate(ids.flatten().tolist()):
        routes_of.get(id, []).append(route)
    order, positions, ends, owners = [], [-1] * ids.numel(), [], []
    for id, routes in routes_of.items():
        kept = routes[: capacity or None]
        for rank, route in enumerate(kept):
            positions[route] = len(order) + rank
        blocks = math.ceil((capacity or len(kept)) / block_size)
        order += kept + [padding] * (blocks * block_size - len(kept))
        owners += [id] * blocks
        ends.append(len(order))
    active = [[id, len(routes)] for id, routes in routes_of.items() if routes]
    return {
        "order": order,
        "positions": positions,
        "ends": ends,
        "counts": [len(routes) for routes in routes_of.values()],
        "active": active + [[0, 0]] * (experts - len(active)),
        "block_experts": owners,
        "total": [len(order)],
    }


def permuted(x, order, routes):
    return x[order.clamp(min=0).long() // routes].masked_fill(order[:, None] < 0, 0)
