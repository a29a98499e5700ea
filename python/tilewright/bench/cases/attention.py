"""Paged attention on the CPU, beside vLLM's and PyTorch's."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright import runtime
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.bench.cases import gpu_attention
from tilewright.bench.cases.paged import Problem, Shape
from tilewright.compat import vllm_cpu


def _through(problem: Problem, layer: Any) -> Call:
    """`layer` is vLLM's ops, or our adapters for them."""
    shape, dtype = problem.shape, problem.setup.dtype
    isa = "amx" if runtime.active_isa() == "amx" and dtype is torch.bfloat16 else "vec"
    isa = "vec16" if shape.page_size % 32 else isa
    kind = (1.0, 1.0, "fp8" if shape.fp8 else "auto")
    copies = [
        problem.empty_caches(torch.uint8 if shape.fp8 else dtype) for _ in range(problem.copies)
    ]
    for caches in copies:
        layer.cpu_attn_reshape_and_cache(
            problem.key, problem.value, *caches, problem.slots, isa, *kind
        )
    sizes = (shape.batch, shape.heads, shape.kv_heads, shape.size)
    plan = layer.get_scheduler_metadata(
        *sizes, problem.counts, dtype, problem.starts, True, -1, isa, True, None
    )
    rest = (
        problem.out,
        problem.starts,
        problem.counts,
        shape.size**-0.5,
        True,
        None,
        -1,
        problem.table,
    )
    rest_and_plan = (*rest, 0.0, plan, None, None, *kind)
    attend = layer.cpu_attention_with_kv_cache
    return rotating(lambda caches: attend(problem.query, *caches, *rest_and_plan), copies)


def _attention(setup: Setup, shape: Shape) -> Case:
    problem = Problem(setup, shape)
    ours = {"ops": problem.through_ops()}
    peers = {"torch unpaged": problem.through_pytorch()}
    if shape.layout == "packed":
        ours["adapter"] = _through(problem, vllm_cpu)
        # vLLM has no fp8 cache at AVX2.
        if setup.vllm is not None and not (shape.fp8 and runtime.active_isa() == "avx2"):
            peers["vLLM"] = _through(problem, setup.vllm)

    def check() -> None:
        ours["ops"]()
        assert_close(problem.out, problem.expected())

    return Case(ours, peers, check, problem.cache_bytes, problem.operations)


def cases(setup: Setup) -> Builders:
    if setup.on_gpu:
        return gpu_attention.cases(setup)
    one, many, prefill = Shape(1, 1, 4096), Shape(16, 1, 4096), Shape(1, 2048, 2048)
    shapes = {
        "decode 1x4096": one,
        "decode 16x4096": many,
        "decode 1x4096 fp8": replace(one, fp8=True),
        "decode 16x4096 fp8": replace(many, fp8=True),
        "decode 16x4096 pages of 16": replace(many, page_size=16),
        "decode 16x4096 row-major HND": replace(many, layout="HND"),
        "decode 16x4096 row-major NHD": replace(many, layout="NHD"),
        "decode 37x333, 9/3 heads of 64": Shape(37, 1, 333, 9, 3, 64, page_size=32),
        "prefill 2048": prefill,
        "prefill 2048 fp8": replace(prefill, fp8=True),
        "prefill 3x500, 9/3 heads of 64": Shape(3, 500, 500, 9, 3, 64, page_size=32),
    }
    return {name: partial(_attention, setup, shape) for name, shape in shapes.items()}
