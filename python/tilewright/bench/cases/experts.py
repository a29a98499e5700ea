"""Mixture-of-experts layers, and on a GPU their grouped products, with weights from DRAM."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops
from tilewright.bench.case import Builders, Case, Setup, assert_close, rotating
from tilewright.bench.cases import expert_peers as peers
from tilewright.bench.cases.expert_peers import GROUP, Mixer, Shape
from tilewright.bench.stacks import Stack, random_routes, relabelled
from tilewright.bench.weights import E4M3, Storage
from tilewright.compat import vllm_cpu

_SHAPES = {
    "qwen3": Shape(experts=128, routes=8, width=2048, inner=768),  # Qwen3-30B-A3B
    "deepseek": Shape(experts=16, routes=2, width=7168, inner=2048),  # A sixteenth of V3's experts.
}
_TOKENS = {"cpu": (1, 16, 64, 512), "cuda": (1, 16, 256, 4096)}
_ROWS_EACH = (1, 16, 256)
_ROUTINGS = {"even": False, "skewed": True}
_CHECKED_ROWS = 4


@dataclass(frozen=True)
class _Scheme:
    storage: Storage
    x_code: ops.InputCode = "none"
    x_group_size: int = 0


_F32 = torch.float32
_FP8_BLOCKS = Storage("packed", "e4m3", GROUP, _F32, GROUP)
_FOUR_BITS = Storage("packed", "uint4", GROUP, has_zeros=True)
_ON_BOTH = {
    "dense": _Scheme(Storage("packed", "float")),
    "int8": _Scheme(Storage("packed", "int8", scale_dtype=_F32), "int8"),
    "fp8": _Scheme(_FP8_BLOCKS),
    "w4a16": _Scheme(_FOUR_BITS),
    "mxfp4": _Scheme(Storage("packed", "e2m1", 32, torch.uint8)),
}
_SCHEMES = {
    "cpu": _ON_BOTH | {"w4a8": _Scheme(_FOUR_BITS, "int8")},
    "cuda": _ON_BOTH
    | {
        "fp8a8": _Scheme(Storage("packed", "e4m3", scale_dtype=_F32), "e4m3"),
        "fp8a8 blocks": _Scheme(_FP8_BLOCKS, "e4m3", GROUP),
    },
}


class _Layer:
    """The weights of one scheme and shape, which consecutive cases share."""

    def __init__(self, setup: Setup, name: str, shape: Shape) -> None:
        self.setup, self.name, self.shape = setup, name, shape
        self.scheme = _SCHEMES[setup.device][name]
        self.up, self.down = (
            Stack(self.scheme.storage, shape.experts, *each, setup.dtype)
            for each in shape.projections
        )

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return {
            **{f"up_{name}": each for name, each in self.up.tensors.items()},
            **{f"down_{name}": each for name, each in self.down.tensors.items()},
            **self.up.options,
            "x_code": self.scheme.x_code,
            "x_group_size": self.scheme.x_group_size,
        }

    @functools.cached_property
    def peers(self) -> dict[str, Mixer]:
        if self.setup.on_gpu:
            return peers.pytorch(self.setup, self.shape)
        return peers.vllm(self.setup, self.shape, self.name)

    def adapter(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        up, down = self.up.tensors, self.down.tensors
        return vllm_cpu.fused_experts_cpu(
            x, up["codes"], down["codes"], weights, ids, False, peers.METHODS[self.name],
            up.get("scales"), down.get("scales"), up.get("zeros"), down.get("zeros"),
            [GROUP, GROUP] if self.name == "fp8" else None, None, None, None, None, True,
        )  # fmt: skip

    def expected(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routes = self.shape.routes
        gates, ups = self.up.multiply(x.repeat_interleave(routes, 0), ids.flatten()).chunk(2, -1)
        results = self.down.multiply(functional.silu(gates) * ups, ids.flatten())
        return (weights[:, None] @ results.view(len(x), routes, -1)).squeeze(1)


def _sample(rows: int) -> slice:
    return slice(None, None, -(-rows // _CHECKED_ROWS))


def _layer_case(layer_of: Callable[[], _Layer], tokens: int, skewed: bool) -> Case:
    layer = layer_of()
    setup, shape, arguments = layer.setup, layer.shape, layer.arguments
    # Small, so that what random codes make of it fits in f16.
    x, out = setup.random(tokens, shape.width, scale=0.25), setup.random(tokens, shape.width)
    draws = relabelled(random_routes(tokens, shape.routes, shape.experts, skewed), shape.experts)
    weights = torch.rand(tokens, shape.routes).softmax(-1)

    def mix(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ops.mix_experts(out, x, ids, weights, **arguments)
        return out

    ways: dict[str, Mixer] = {"ops": mix}
    if layer.name in peers.METHODS and not setup.on_gpu:
        ways["adapter"] = layer.adapter

    def check() -> None:
        sample = _sample(tokens)
        expected = layer.expected(x[sample], draws[0][sample], weights[sample])
        share = {"none": 0.02, "int8": 0.08, "e4m3": 0.15}[layer.scheme.x_code]
        for way in ways.values():
            result = way(x, draws[0], weights)
            assert isinstance(result, Tensor)
            assert_close(result[sample], expected, share)

    def calls(mixers: dict[str, Mixer]) -> dict[str, Callable[[], object]]:
        return {
            name: rotating(partial(lambda mixer, ids: mixer(x, ids, weights), each), draws)
            for name, each in mixers.items()
        }

    read = len(draws[0].unique()) * (layer.up.expert_bytes + layer.down.expert_bytes)
    # The compute probe multiplies floats, so it is no ceiling for 8-bit products.
    floats = layer.scheme.x_code == "none"
    operations = 6 * tokens * shape.routes * shape.width * shape.inner if floats else 0
    return Case(calls(ways), calls(layer.peers), check, read, operations)


def _grouped_case(layer_of: Callable[[], _Layer], rows_each: int, skewed: bool) -> Case:
    """The first projection alone, on sorted rows that are already quantised."""
    layer = layer_of()
    setup, stack, scheme = layer.setup, layer.up, layer.scheme
    rows = rows_each * stack.experts
    ids = torch.arange(rows) // rows_each
    if skewed:
        ids = relabelled(random_routes(rows, 1, stack.experts, True), stack.experts)[0]
        ids = ids.flatten().sort().values
    ends = ids.bincount(minlength=stack.experts).cumsum(0).int()
    x, out = setup.random(rows, stack.depth), setup.random(rows, stack.channels)
    arguments, given = {**stack.tensors, **stack.options, "ends": ends}, x
    if scheme.x_code != "none":
        given = torch.empty_like(x, dtype=torch.int8 if scheme.x_code == "int8" else E4M3)
        arguments["x_scales"] = torch.empty(
            rows, stack.depth // (scheme.x_group_size or stack.depth)
        )
        ops.quantize(given, x, arguments["x_scales"])
        ops.dequantize(x, given, arguments["x_scales"])

    def multiply() -> None:
        ops.grouped_linear(out, given, **arguments)

    def check() -> None:
        multiply()
        assert_close(out[_sample(rows)], stack.multiply(x[_sample(rows)], ids[_sample(rows)]))

    rivals: dict[str, Callable[[], object]] = {}
    if setup.dtype is torch.bfloat16:
        dense = peers.dense_stack(setup, stack.experts, stack.channels, stack.depth)
        rivals["_grouped_mm bf16"] = partial(peers.grouped_mm, x, dense, ends)
    operations = 2 * rows * stack.channels * stack.depth if scheme.x_code == "none" else 0
    return Case(
        {"ops": multiply}, rivals, check, len(ids.unique()) * stack.expert_bytes, operations
    )


def cases(setup: Setup) -> Builders:
    layer_of = functools.lru_cache(maxsize=1)(partial(_Layer, setup))
    builders: Builders = {}
    for scheme in _SCHEMES[setup.device]:
        for model, shape in _SHAPES.items():
            layer = partial(layer_of, scheme, shape)
            for routing, skewed in _ROUTINGS.items():
                name = f"{scheme} {model} {routing}"
                for rows in _ROWS_EACH if setup.on_gpu else ():
                    builders[f"grouped {name} R={rows}"] = partial(
                        _grouped_case, layer, rows, skewed
                    )
                for tokens in _TOKENS[setup.device][skewed:]:  # One token cannot be skewed.
                    builders[f"experts {name} M={tokens}"] = partial(
                        _layer_case, layer, tokens, skewed
                    )
    return builders
