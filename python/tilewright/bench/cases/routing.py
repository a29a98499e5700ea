"""The steps around a layer of experts, at the sizes of Qwen3-30B-A3B and DeepSeek-V3."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close

_ROUTES, _EXPERTS, _WIDTH = 8, 128, 2048
_GROUPS, _KEPT_GROUPS = 8, 4


def _softmax_router(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1, torch.float32).topk(_ROUTES)
    return weights / weights.sum(-1, keepdim=True), ids


def _grouped_router(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid()
    keys = (scores + bias).unflatten(1, (_GROUPS, -1))
    kept = keys.topk(2).values.sum(-1).topk(_KEPT_GROUPS).indices
    excluded = torch.ones_like(keys[..., 0], dtype=torch.bool).scatter(1, kept, False)
    ids = keys.masked_fill(excluded[..., None], -torch.inf).flatten(1).topk(_ROUTES).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(-1, keepdim=True), ids


def _route(setup: Setup, tokens: int, grouped: bool) -> Case:
    logits = setup.random(tokens, _EXPERTS * (2 if grouped else 1))
    weights, ids = torch.empty(tokens, _ROUTES), torch.empty(tokens, _ROUTES, dtype=torch.int32)
    ours = partial(ops.route_tokens, weights, ids, logits, renormalize=True)
    if grouped:
        bias = torch.rand(logits.shape[1]) / 8
        groups = {"groups": _GROUPS, "kept_groups": _KEPT_GROUPS, "group_top": 2}
        ours = partial(ours, scoring="sigmoid", bias=bias, **groups)
        peers = setup.pytorch_peers(_grouped_router, logits, bias)
        expected = _grouped_router(logits, bias)[0]
    else:
        peers, expected = setup.pytorch_peers(_softmax_router, logits), _softmax_router(logits)[0]

    def check() -> None:
        ours()
        assert_close(weights, expected, 0.2)  # Rounding may swap two experts that nearly tie.

    return Case({"ops": ours}, peers, check)


def _random_ids(tokens: int) -> Tensor:
    return torch.rand(tokens, _EXPERTS).topk(_ROUTES).indices.int()


def _sorted(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    experts, order = ids.flatten().sort(stable=True)
    positions = torch.empty_like(order).scatter(
        0, order, torch.arange(len(order), device=ids.device)
    )
    numbers = torch.arange(_EXPERTS, dtype=ids.dtype, device=ids.device)
    return order, positions.view(ids.shape), torch.searchsorted(experts, numbers, right=True)


def _sort(setup: Setup, tokens: int) -> Case:
    ids = _random_ids(tokens)
    expected = [each.int() for each in _sorted(ids)]
    order, positions, ends = got = [torch.empty_like(each) for each in expected]
    ours = partial(ops.sort_routes, order, ids, _EXPERTS, positions=positions, ends=ends)

    def check() -> None:
        ours()
        if not all(map(torch.equal, got, expected)):
            raise RuntimeError("the result is wrong: it disagrees with PyTorch's sort")

    return Case({"ops": ours}, setup.pytorch_peers(_sorted, ids), check)


def _moving(
    setup: Setup, ours: Call, out: Tensor, source: Tensor, peers: dict[str, Call], expected: Tensor
) -> Case:
    def check() -> None:
        ours()
        assert_close(out, expected)

    return Case({"ops": ours}, peers, check, setup.dram_bytes(out, source))


def _permuted(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(0, order // _ROUTES)


def _permuted_codes(x: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    rows = _permuted(x, order).float()
    scales = rows.abs().amax(-1, keepdim=True) / 127
    return (rows * (1 / scales)).round().to(torch.int8), scales


def _permute(setup: Setup, tokens: int, quantizes: bool) -> Case:
    x, order = setup.random(tokens, _WIDTH), _sorted(_random_ids(tokens))[0].int()
    expected = _permuted_codes(x, order)[0] if quantizes else _permuted(x, order)
    out, scales = torch.empty_like(expected), torch.empty(len(order))
    ours: Call = partial(ops.permute_rows, out, x, order, _ROUTES)
    if quantizes:
        ours = partial(ops.permute_quantize, out, x, order, _ROUTES, scales)
    peers = setup.pytorch_peers(_permuted_codes if quantizes else _permuted, x, order)
    return _moving(setup, ours, out, x, peers, expected)


def _combined(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return (rows[positions] * weights[..., None].to(rows.dtype)).sum(1)


def _combine(setup: Setup, tokens: int) -> Case:
    rows, positions = setup.random(tokens * _ROUTES, _WIDTH), _sorted(_random_ids(tokens))[1].int()
    given, out = (rows, positions, torch.rand(tokens, _ROUTES)), setup.random(tokens, _WIDTH)
    ours = partial(ops.combine_routes, out, *given)
    return _moving(
        setup, ours, out, rows, setup.pytorch_peers(_combined, *given), _combined(*given)
    )


def cases(setup: Setup) -> Builders:
    kinds: dict[str, Callable[[Setup, int], Case]] = {
        "softmax top-8 of 128": partial(_route, grouped=False),
        "grouped top-8 of 256": partial(_route, grouped=True),
        "sort": _sort,
        "permute": partial(_permute, quantizes=False),
        "permute to int8": partial(_permute, quantizes=True),
        "combine": _combine,
    }
    return {
        f"{name} M={tokens}": partial(build, setup, tokens)
        for name, build in kinds.items()
        for tokens in setup.token_counts
    }
