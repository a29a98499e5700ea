"""Moves of cache pages beside a plain copy, and the classic layout beside the native one."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.bench.cases.paged import Problem, Shape
from tilewright.compat import vllm_ascend, vllm_classic

_HEADS, _SIZE = 8, 128


def _classic(setup: Setup, shape: Shape, sparse: bool = False) -> Case:
    """The peer is our own call on row-major pages. With `sparse`, 3 in 16 keys are seen."""
    problem = Problem(setup, shape)
    kind, chunk = "fp8" if shape.fp8 else "auto", 16 // problem.cache_dtype.itemsize
    copies = [
        (keys.unflatten(3, (-1, chunk)).transpose(2, 3).contiguous(), values.mT.contiguous())
        for keys, values in problem.caches
    ]
    out, query = problem.out, problem.query
    tables = (problem.table, problem.counts, shape.page_size, shape.keys)
    rest: tuple[Any, ...] = (shape.size**-0.5, *tables, None, kind)
    v2_rest: tuple[Any, ...] = (*rest, 1.0, 1.0, *((0, 4, 8, 64) if sparse else ()))
    mapping = torch.arange(shape.heads, dtype=torch.int32) // (shape.heads // shape.kv_heads)

    def v2(caches: tuple[Tensor, Tensor]) -> None:
        vllm_classic.paged_attention_v2(
            out, out, out, out, query, *caches, shape.kv_heads, *v2_rest
        )

    def v1(caches: tuple[Tensor, Tensor]) -> None:
        vllm_classic.paged_attention_v1(out, query, *caches, mapping, *rest)

    ours = {"v2": rotating(v2, copies), "v1 with a head mapping": rotating(v1, copies)}

    def check() -> None:
        v1(copies[0])
        assert_close(out, problem.expected(setup.dtype))

    return Case(ours, {"native": problem.through_ops()}, check)


def _caches(setup: Setup, count: int, pages: int, page_size: int, place: str) -> Tensor:
    shape = (count, pages, page_size, _HEADS, _SIZE)
    caches = setup.random(*shape).to(setup.device if place == "device" else "cpu")
    return caches.pin_memory() if place == "pinned" else caches


def _plain_copy(target: Tensor, source: Tensor, pages: int, turns: int) -> Call:
    """Of as many bytes as `pages` pages of each cache, from `turns` different places."""
    count = target[:, :pages].numel()
    parts = [each.flatten()[: turns * count].split(count) for each in (target, source)]
    return rotating(
        lambda pair: pair[0].copy_(pair[1], non_blocking=True), zip(*parts, strict=True)
    )


def _turns(setup: Setup, caches: int, pages: int, page_size: int) -> int:
    return setup.copy_count(2 * caches * pages * page_size * _HEADS * _SIZE * setup.dtype.itemsize)


def _copy(setup: Setup, layers: int, pages: int) -> Case:
    turns = _turns(setup, 2 * layers, pages, 16)
    caches = _caches(setup, 2 * layers, 2 * pages * turns, 16, "device")
    keys, values = list(caches[:layers]), list(caches[layers:])
    pairs = torch.randperm(2 * pages * turns).view(turns, pages, 2)

    def check() -> None:
        vllm_classic.copy_blocks(keys, values, pairs[0])
        assert_close(caches[:, pairs[0, :, 1]], caches[:, pairs[0, :, 0]], 0)

    ours = rotating(partial(vllm_classic.copy_blocks, keys, values), pairs)
    copy = _plain_copy(caches[:layers], caches[layers:], 2 * pages, turns)
    return Case({"adapter": ours}, {}, check, copy=copy)


def _swap(setup: Setup, pages: int, route: tuple[str, str]) -> Case:
    turns = _turns(setup, 1, pages, 16) if set(route) == {"device"} else 2
    source, target = (_caches(setup, 1, pages * turns, 16, place) for place in route)
    orders = [torch.randperm(pages * turns, device="cpu") for _ in route]
    pairs = torch.stack(orders, 1).view(turns, pages, 2)
    swap = partial(vllm_classic.swap_blocks, source[0], target[0])

    def check() -> None:
        swap(pairs[0])
        if setup.on_gpu:
            torch.cuda.synchronize()
        assert_close(target[0, pairs[0, :, 1]].cpu(), source[0, pairs[0, :, 0]].cpu(), 0)

    copy = _plain_copy(target, source, pages, turns)
    replayed = "pageable" not in route
    return Case({"adapter": rotating(swap, pairs)}, {}, check, copy=copy, replayed=replayed)


def _transpose(setup: Setup, layers: int, pages: int, page_size: int, split: int) -> Case:
    turns = 2 * _turns(setup, 2 * layers, pages, page_size)
    caches = _caches(setup, 2 * layers, pages * turns, page_size, "device")
    lists, ids = (list(caches[:layers]), list(caches[layers:])), torch.randperm(pages * turns)

    def transpose(own: Tensor) -> None:
        vllm_ascend.transpose_kv_cache_by_block(
            *lists, own, page_size, _HEADS, _SIZE, split, layers
        )

    def check() -> None:
        before = caches[-1, ids[:pages]].view(pages, split, page_size, -1)
        transpose(ids[:pages])
        assert_close(caches[-1, ids[:pages]].flatten(1), before.transpose(1, 2).flatten(1), 0)

    copy = _plain_copy(caches[:layers], caches[layers:], 2 * pages, turns // 2)
    return Case({"adapter": rotating(transpose, ids.split(pages))}, {}, check, copy=copy)


def _write(setup: Setup, tokens: int, run: int) -> Case:
    """Tokens go to `run` consecutive slots at a time. The peer is our write to row-major pages."""
    key, value = setup.random(2, tokens, _HEADS, _SIZE)
    keys, values = setup.random(2, tokens // run, _HEADS, 16, _SIZE)
    slots = (torch.randperm(tokens // run)[:, None] * 16 + torch.arange(run)).flatten()
    chunk = 16 // key.itemsize
    classic = (keys.view(-1, _HEADS, _SIZE // chunk, 16, chunk), values.view(-1, _HEADS, _SIZE, 16))
    ours = partial(ops.write_kv_cache, *classic, key, value, slots)

    def check() -> None:
        ours()
        assert_close(classic[1][slots // 16, :, :, slots % 16], value, 0)

    native = partial(ops.write_kv_cache, keys, values, key, value, slots)
    return Case({"ops": ours}, {"native": native}, check)


def _name(shape: Shape) -> str:
    kind = " fp8" if shape.fp8 else ""
    sizes = f"heads of {shape.size}, pages of {shape.page_size}"
    return f"classic decode {shape.batch}x{shape.keys}{kind}, {sizes}"


def cases(setup: Setup) -> Builders:
    usual = Shape(12, 1, 4096, heads=64 if setup.on_gpu else 32, page_size=16, layout="HND")
    shapes = [replace(usual, batch=n, fp8=fp8) for fp8 in (False, True) for n in (1, 12, 64)]
    shapes += [replace(usual, page_size=n, fp8=fp8) for fp8 in (False, True) for n in (8, 32)]
    shapes += [replace(usual, size=size) for size in (64, 80, 256)]
    builders: Builders = {_name(shape): partial(_classic, setup, shape) for shape in shapes}
    builders[f"block-sparse {_name(usual)}"] = partial(_classic, setup, usual, True)
    builders[f"f32 {_name(usual)}"] = partial(_classic, replace(setup, dtype=torch.float32), usual)
    for tokens, run in [(64, 1), (8192, 16)]:
        builders[f"classic write {tokens}x8x128"] = partial(_write, setup, tokens, run)
    for pages in (4, 64):
        builders[f"copy {pages} pages in 32 layers"] = partial(_copy, setup, 32, pages)
    routes = {"": ("device", "device")}
    for host in ("pinned", "pageable") if setup.on_gpu else ():
        routes |= {f" to {host} memory": ("device", host), f" from {host} memory": (host, "device")}
    for name, route in routes.items():
        for pages in (64, 1024):
            builders[f"swap {pages} pages{name}"] = partial(_swap, setup, pages, route)
    for pages, page_size, split in [(8, 128, 4), (8, 128, 8), (32, 16, 2)]:
        name = f"transpose {pages} pages of {page_size} in 32 layers, {split} ways"
        builders[name] = partial(_transpose, setup, 32, pages, page_size, split)
    return builders
