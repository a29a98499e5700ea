"""Paged attention on a GPU, beside cuDNN's on unpaged 16-bit keys and, if installed, FlashInfer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.bench.cases.paged import Problem, Shape
from tilewright.compat import flashinfer


def _by_cudnn(attention: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attention(*tensors)


def _through_trtllm(problem: Problem) -> Call:
    shape = problem.shape
    lengths = (problem.out.new_empty(0), problem.table, problem.counts)
    scales = (shape.size**-0.5, 1.0)
    entry: Callable[..., object] = flashinfer.decode.trtllm_batch_decode_with_kv_cache
    rest: tuple[object, ...] = (*lengths, shape.keys, *scales)
    if shape.queries > 1:
        entry = flashinfer.prefill.trtllm_batch_context_with_kv_cache
        starts = (problem.starts, problem.starts)
        rest = (*lengths, shape.queries, shape.keys, *scales, shape.batch, *starts)
    query = problem.stored_query
    return rotating(lambda caches: entry(query, caches, *rest, out=problem.out), problem.caches)


def _through_wrapper(problem: Problem, library: Any) -> Call:
    """`library` is FlashInfer, or our adapter for it."""
    shape = problem.shape
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(
        torch.zeros(256 << 20, dtype=torch.uint8),
        "HND",
        backend="fa2" if shape.queries == 1 else "auto",  # As FlashInfer's decode wrapper does.
    )
    wrapper.plan(
        problem.starts,
        torch.arange(shape.batch + 1, dtype=torch.int32) * problem.table.shape[1],
        problem.table.flatten(),
        (problem.counts - 1) % shape.page_size + 1,
        shape.heads,
        shape.kv_heads,
        shape.size,
        shape.page_size,
        causal=True,
        q_data_type=problem.query.dtype,
        kv_data_type=problem.cache_dtype,
    )
    run = partial(wrapper.run, problem.query, out=problem.out)
    return rotating(lambda caches: run(tuple(caches)), problem.caches)


def _attention(setup: Setup, shape: Shape) -> Case:
    problem = Problem(setup, shape)
    ours = {"ops": problem.through_ops(), "trtllm": _through_trtllm(problem)}
    peers = {"cuDNN": problem.through_pytorch(partial(_by_cudnn, problem.pytorch_attention))}
    if shape.queries == 1:
        shared_heads = partial(scaled_dot_product_attention, enable_gqa=True)
        peers["cuDNN GQA"] = problem.through_pytorch(partial(_by_cudnn, shared_heads))
    if not shape.fp8_query:
        ours["wrapper"] = _through_wrapper(problem, flashinfer)
        if find_spec("flashinfer") is not None:
            peers["FlashInfer"] = _through_wrapper(problem, import_module("flashinfer"))

    def check() -> None:
        ours["ops"]()
        assert_close(problem.out, problem.expected(setup.dtype), 0.12 if shape.fp8_query else 0.02)

    return Case(ours, peers, check, problem.cache_bytes, problem.operations)


def _extras(setup: Setup, shape: Shape) -> Case:
    """What sinks and narrow outputs cost. The peer is our own plain call."""
    problem = Problem(setup, shape)
    tokens, heads, size = problem.out.shape
    narrow = problem.out.to(torch.float8_e4m3fn)
    codes = torch.empty(tokens, heads, size // 2, dtype=torch.uint8)
    scales = narrow.new_empty(-(-tokens // 128) * 128, heads * size // 16)
    ours = {
        "NVFP4": problem.through_ops(codes, block_scales=scales, global_scale=500.0),
        "fp8": problem.through_ops(narrow, out_scale=64.0),
        "sinks": problem.through_ops(sinks=torch.rand(heads)),
    }

    def check() -> None:
        ours["fp8"]()
        assert_close(narrow.float() / 64, problem.expected(setup.dtype), 0.2)

    return Case(ours, {"plain": problem.through_ops()}, check)


def _name(shape: Shape) -> str:
    kind = "decode" if shape.queries == 1 else "prefill"
    dtype = " fp8" if shape.fp8_query else " fp8 cache" if shape.fp8 else ""
    pages = "" if shape.page_size == 16 else f", pages of {shape.page_size}"
    heads = f"{shape.heads}/{shape.kv_heads} heads of {shape.size}"
    return f"{kind} {shape.batch}x{shape.keys}{dtype}, {heads}{pages}"


def cases(setup: Setup) -> Builders:
    decode = Shape(12, 1, 4096, heads=64, page_size=16, layout="HND")
    prefill = replace(decode, batch=4, queries=4096)
    plain = [replace(decode, batch=batch) for batch in (1, 4, 12, 64)]
    plain += [replace(prefill, queries=n, keys=n) for n in (1024, 4096)]
    plain += [replace(prefill, batch=1, queries=16384, keys=16384)]
    shapes = plain + [replace(shape, fp8=True, fp8_query=True) for shape in plain[2:]]
    shapes += [replace(shape, heads=40) for shape in shapes]
    for shape in (decode, prefill):
        shapes += [replace(shape, size=size) for size in (64, 256)]
        shapes += [replace(shape, fp8=True), replace(shape, page_size=1)]
    shapes += [
        replace(decode, batch=64, page_size=128),
        replace(decode, batch=37, keys=333, heads=9, kv_heads=3, size=64),
        replace(decode, batch=200, keys=700, heads=32),
        replace(prefill, batch=3, queries=500, keys=500, heads=32, kv_heads=32, size=96),
    ]
    builders: Builders = {_name(shape): partial(_attention, setup, shape) for shape in shapes}
    for shape in (decode, prefill):
        narrow = replace(shape, fp8=True, fp8_query=True)
        builders[f"NVFP4 output, {_name(narrow)}"] = partial(_extras, setup, narrow)
    return builders
