"""What expert layers are compared with. Each peer has random weights of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import runtime
from tilewright.bench.case import Setup
from tilewright.bench.stacks import stack_of
from tilewright.bench.weights import E4M3, random_bytes, random_codes, random_scales

Mixer = Callable[[Tensor, Tensor, Tensor], object]
"""A whole layer, from x, the ids and the route weights."""

GROUP = 128
METHODS = {"dense": 0, "int8": 1, "fp8": 2, "w4a8": 3, "mxfp4": 4}
"""The `moe_comp_method` of each scheme that vLLM has."""


@dataclass(frozen=True)
class Shape:
    experts: int
    routes: int
    width: int
    inner: int

    @property
    def projections(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The channels and inputs of each."""
        return (2 * self.inner, self.width), (self.width, self.inner)


def dense_stack(setup: Setup, experts: int, channels: int, depth: int) -> Tensor:
    return setup.random(64, depth, scale=depth**-0.5).repeat(experts, channels // 64, 1)


def grouped_mm(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(x, stack.mT, offs=ends)


def pytorch(setup: Setup, shape: Shape) -> dict[str, Mixer]:
    """On a GPU, the unquantised layer as transformers runs it."""
    if setup.dtype is not torch.bfloat16:
        return {}
    up, down = (dense_stack(setup, shape.experts, *each) for each in shape.projections)
    experts = torch.arange(shape.experts, dtype=torch.int32)

    def mix(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ordered, order = ids.flatten().sort()
        ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
        gates, ups = grouped_mm(x[order // shape.routes], up, ends).chunk(2, -1)
        results = grouped_mm(functional.silu(gates) * ups, down, ends)
        by_route = torch.empty_like(results).index_copy_(0, order, results)
        return torch.bmm(weights.to(x.dtype)[:, None], by_route.view(len(x), shape.routes, -1))

    return {"_grouped_mm bf16": mix}


def _vllm_projection(setup: Setup, method: str, n: int, k: int) -> list[Tensor | None]:
    """One expert's packed codes, scales and zeros."""
    vllm, pack = setup.vllm, setup.vllm.convert_weight_packed
    if method == "dense":
        return [pack(dense_stack(setup, 1, n, k)), None, None]
    if method == "int8":
        codes = random_bytes(1, n, k).view(torch.int8)
        return [pack(codes), random_scales((1, n), torch.float32), None]
    if method == "fp8":
        codes = random_codes(n, k, "e4m3").view(E4M3)[None]
        return [pack(codes), random_scales((1, n // GROUP, k // GROUP), torch.float32), None]
    if method == "mxfp4":
        scales = vllm.convert_scale_packed(random_scales((1, n, k // 32), torch.uint8))
        return [pack(random_bytes(1, n, k // 2)), scales, None]
    words, zeros = (random_bytes(1, rows, n // 2).view(torch.int32) for rows in (k, k // GROUP))
    scales = random_scales((1, k // GROUP, n), setup.dtype)
    codes, zeros, scales = vllm.convert_weight_packed_scale_zp(words, zeros, scales, 0)
    return [codes, scales, zeros]


def _vllm_packed(setup: Setup, shape: Shape, method: str) -> Mixer:
    (w1, scales1, zeros1), (w2, scales2, zeros2) = (
        [
            None if each is None else stack_of(each, shape.experts)
            for each in _vllm_projection(setup, method, *sizes)
        ]
        for sizes in shape.projections
    )
    weights = (METHODS[method], scales1, scales2, zeros1, zeros2)
    rest = ([GROUP, GROUP] if method == "fp8" else None, None, None, None, None, True)
    fused = setup.vllm.fused_experts_cpu
    names = [each.name for each in fused.default._schema.arguments]

    def mix(x: Tensor, ids: Tensor, route_weights: Tensor) -> object:
        if "inplace" in names:  # Older releases have no `out`.
            return fused(x, w1, w2, route_weights, ids, False, *weights, *rest)
        x_scale = [None] * names.count("a1_scale")
        return fused(torch.empty_like(x), x, w1, w2, route_weights, ids, *weights, *x_scale, *rest)

    return mix


def _vllm_portable(setup: Setup, shape: Shape) -> Mixer:
    hint = "amx" if runtime.active_isa() == "amx" and setup.dtype is torch.bfloat16 else "vec"
    # Random weights look the same when they are packed.
    up, down = (dense_stack(setup, shape.experts, *each) for each in shape.projections)
    return lambda x, ids, weights: setup.vllm.cpu_fused_moe(
        torch.empty_like(x), x, up, down, None, None, weights, ids, False, "silu", hint
    )


def vllm(setup: Setup, shape: Shape, method: str) -> dict[str, Mixer]:
    peers = {}
    if setup.has_packed_vllm_ops and method in METHODS:
        peers["vLLM packed"] = _vllm_packed(setup, shape, method)
    if method == "dense" and hasattr(setup.vllm, "cpu_fused_moe"):
        peers["vLLM portable"] = _vllm_portable(setup, shape)
    return peers
