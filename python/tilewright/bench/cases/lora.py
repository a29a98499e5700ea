"""Eight LoRA adapters of rank 16 in one batch, with another layer's adapters on each call."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.compat import vllm_ascend

_ADAPTERS, _RANK, _WIDTH, _SCALE = 8, 16, 4096, 0.5
_TOKENS = (1, 16, 64, 512)

_Segments = list[tuple[int, int, int]]
"""The adapter, the first row and the end of each."""


def _gathered(out: Tensor, x: Tensor, ids: Tensor, shrink: Tensor, expand: Tensor) -> None:
    """A copy of its adapter for each row."""
    inner = torch.bmm(x[:, None], shrink[ids].mT)
    out[:, None].baddbmm_(inner, expand[ids].mT, alpha=_SCALE)


def _masked(out: Tensor, x: Tensor, ids: Tensor, shrink: Tensor, expand: Tensor) -> None:
    """All adapters as one of eight times the rank. `expand` is `[n, adapters · rank]`."""
    inner = (x @ shrink.flatten(0, 1).T).view(len(x), _ADAPTERS, _RANK)
    inner *= (ids[:, None] == torch.arange(_ADAPTERS, device=ids.device))[..., None]
    out.addmm_(inner.flatten(1), expand.T, alpha=_SCALE)


def _by_segment(
    out: Tensor, x: Tensor, segments: _Segments, shrink: Tensor, expand: Tensor
) -> None:
    for adapter, first, end in segments:
        out[first:end].addmm_(x[first:end] @ shrink[adapter].T, expand[adapter].T, alpha=_SCALE)


def _by_adapter(
    out: Tensor, x: Tensor, rows: dict[int, Tensor], shrink: Tensor, expand: Tensor
) -> None:
    """The host has listed each adapter's rows beforehand, for all layers."""
    for adapter, own in rows.items():
        out.index_add_(0, own, x[own] @ shrink[adapter].T @ expand[adapter].T, alpha=_SCALE)


def _case(setup: Setup, tokens: int, in_segments: bool) -> Case:
    x, out = setup.random(tokens, _WIDTH), setup.random(tokens, _WIDTH)
    shrink = setup.random(_ADAPTERS, _RANK, _WIDTH, scale=_WIDTH**-0.5)
    expand = setup.random(_ADAPTERS, _WIDTH, _RANK, scale=_RANK**-0.5)
    count = setup.copy_count(shrink.nbytes + expand.nbytes)
    layers = [(shrink.clone(), expand.clone()) for _ in range(count)]
    ids = torch.arange(tokens) * _ADAPTERS // tokens
    adapters, counts = ids.unique(return_counts=True)
    if not in_segments:
        ids = ids[torch.randperm(tokens)]
    groups = {"ids": adapters, "counts": counts} if in_segments else {"ids": ids}

    def add(shrink: Tensor, expand: Tensor) -> None:
        ops.add_lora(
            out, x, shrink, expand, groups["ids"], counts=groups.get("counts"), scale=_SCALE
        )

    inner = torch.empty(tokens, _RANK)

    def in_two_calls(shrink: Tensor, expand: Tensor) -> None:
        if in_segments:
            vllm_ascend.sgmv_shrink(x, shrink, adapters, counts, inner, _SCALE)
            vllm_ascend.sgmv_expand(inner, expand, adapters, counts, out, 0, _WIDTH)
        else:
            vllm_ascend.bgmv_shrink(x, shrink, ids, inner, _SCALE)
            vllm_ascend.bgmv_expand(inner, expand, ids, out, 0, _WIDTH)

    def over(
        stacks: list[tuple[Tensor, Tensor]], function: Callable[..., object], *args: object
    ) -> Call:
        return rotating(lambda pair: function(*args, *pair), stacks)

    joined = [(first, second.transpose(0, 1).flatten(1)) for first, second in layers]
    peers = {
        "torch gathered": over(layers, _gathered, out, x, ids),
        "torch masked": over(joined, _masked, out, x, ids),
    }
    if in_segments or tokens == 1:
        bounds = itertools.pairwise([0, *counts.cumsum(0).tolist()])
        segments = [(each, *own) for each, own in zip(adapters.tolist(), bounds, strict=True)]
        peers["torch by segment"] = over(layers, _by_segment, out, x, segments)
    else:
        rows = {each: (ids == each).nonzero().flatten() for each in adapters.tolist()}
        peers["torch by adapter"] = over(layers, _by_adapter, out, x, rows)
    if setup.compile_peers:
        torch.compiler.reset()
        compiled = torch.compile(_masked, dynamic=False)
        peers["torch.compile masked"] = over(joined, compiled, out, x, ids)

    def check() -> None:
        for way in (add, in_two_calls):
            expected = out.to(torch.float32, copy=True)
            _gathered(expected, x.float(), ids, shrink.float(), expand.float())
            way(shrink, expand)
            assert_close(out, expected)

    ours = {"ops": over(layers, add), "adapter": over(layers, in_two_calls)}
    read = len(adapters) * (shrink[0].nbytes + expand[0].nbytes)
    return Case(ours, peers, check, read, 4 * tokens * _RANK * _WIDTH)


def cases(setup: Setup) -> Builders:
    return {
        f"lora by {way} M={tokens}": partial(_case, setup, tokens, way == "segment")
        for way in ("row", "segment")
        for tokens in _TOKENS
    }
