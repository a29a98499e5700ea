"""What comes before DeepSeek-V3's latent attention. Our weights are NZ, and PyTorch's row-major."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating

_HIDDEN, _RANK, _LATENT, _ROPE, _PLAIN, _HEADS = 7168, 1536, 512, 64, 128, 128
_SHAPES = ((_LATENT + _ROPE + _RANK, _HIDDEN), (_HEADS * (_PLAIN + _ROPE), _RANK))
_SCALE = 2.0**-12
_Weights = list[Tensor]


def _in_strips(matrix: Tensor) -> Tensor:
    return torch.unflatten(matrix, -1, (-1, 32 // matrix.itemsize)).transpose(-2, -3).contiguous()


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype is not torch.int8:
        return linear(x, weight)
    step = x.abs().amax(1, keepdim=True).float() / 127
    codes = (x / step).round().to(torch.int8)
    if x.is_cuda and len(x) <= 16:  # cuBLAS takes no fewer.
        codes = pad(codes, (0, 0, 0, 32 - len(x)))
    return (torch._int_mm(codes, weight.T)[: len(x)] * (step * _SCALE)).to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


def _in_pytorch(given: tuple[Tensor, ...], weights: _Weights) -> tuple[Tensor, Tensor]:
    latents, keys, x, slots, cos, sin, query_norm, latent_norm = given
    latent, key, z = _product(x, weights[0]).split([_LATENT, _ROPE, _RANK], 1)
    latents[slots] = rms_norm(latent, (_LATENT,), latent_norm, 1e-6)
    keys[slots] = _rotated(key, cos, sin)
    query = _product(rms_norm(z, (_RANK,), query_norm, 1e-6), weights[1]).view(len(x), _HEADS, -1)
    rope = _rotated(query[..., _PLAIN:], cos[:, None], sin[:, None])
    return _by_head(query[..., :_PLAIN], weights[2]), rope


def _cold(setup: Setup, function: Callable[[_Weights], object], weights: _Weights) -> Call:
    count = setup.copy_count(sum(each.nbytes for each in weights))
    return rotating(function, [[each.clone() for each in weights] for _ in range(count)])


def _preprocess(setup: Setup, tokens: int, is_int8: bool) -> Case:
    weights = [
        torch.randint(-127, 128, shape, dtype=torch.int8)
        if is_int8
        else setup.random(*shape, scale=0.02)
        for shape in _SHAPES
    ]
    weights.append(setup.random(_HEADS, _PLAIN, _LATENT, scale=0.1))
    strips = [*map(_in_strips, weights[:2]), weights[2]]
    caches = [setup.random(2 * tokens, width) for width in (_LATENT, _ROPE)]
    inputs = (
        setup.random(tokens, _HIDDEN),
        torch.randperm(2 * tokens)[:tokens],
        *setup.random(2, tokens, _ROPE),
    )
    norms = setup.random(_RANK), setup.random(_LATENT)
    outs = [setup.random(tokens, _HEADS, width) for width in (_LATENT, _ROPE)]
    down, up = (torch.full(shape[:1], _SCALE) if is_int8 else None for shape in _SHAPES)
    first = (*outs, *(cache[None] for cache in caches), *inputs)
    given = (*caches, *inputs, *norms)

    def ours(own: _Weights) -> None:
        tensors = [*first, *own, *norms]
        ops.project_latent(*tensors, down_scales=down, up_scales=up)

    peers = {"torch": _cold(setup, partial(_in_pytorch, given), weights)}
    if setup.compile_peers:
        torch.compiler.reset()
        compiled = partial(torch.compile(_in_pytorch, dynamic=False), given)
        peers["torch.compile"] = _cold(setup, compiled, weights)

    def check() -> None:
        ours(strips)
        for got, expected in zip(outs, _in_pytorch(given, weights), strict=True):
            assert_close(got.flatten(1), expected.flatten(1), 0.05)

    operations = 2 * tokens * sum(each.numel() for each in weights)
    nbytes = sum(each.nbytes for each in weights)
    return Case(
        {"ops": _cold(setup, ours, strips)}, peers, check, nbytes, 0 if is_int8 else operations
    )


def _head_linear(setup: Setup, tokens: int, depth: int, channels: int) -> Case:
    x, out = setup.random(tokens, _HEADS, depth), setup.random(tokens, _HEADS, channels)
    weight = setup.random(_HEADS, depth, channels)

    def run(own: _Weights) -> None:
        ops.head_linear(out, x, own[0])

    def check() -> None:
        run([_in_strips(weight)])
        assert_close(out, _by_head(x, weight))

    ours = {"ops": _cold(setup, run, [weight]), "NZ": _cold(setup, run, [_in_strips(weight)])}
    peers = {"torch": _cold(setup, lambda own: _by_head(x, own[0]), [weight])}
    return Case(ours, peers, check, weight.nbytes, 2 * tokens * weight.numel())


def cases(setup: Setup) -> Builders:
    counts = (1, 16, 1024 if setup.on_gpu else 128)
    builders: Builders = {
        f"preprocess {'int8 ' * is_int8}{tokens}": partial(_preprocess, setup, tokens, is_int8)
        for is_int8 in (True, False)
        for tokens in counts
    }
    return builders | {
        f"head linear {tokens}x128x{depth}x{channels}": partial(
            _head_linear, setup, tokens, depth, channels
        )
        for depth, channels in ((_PLAIN, _LATENT), (_LATENT, _PLAIN))
        for tokens in counts
    }
