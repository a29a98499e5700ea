"""Inputs and a float64 reference for `project_latent`."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from harness import assert_rounded, bits
from tilewright import ops

MODES = ["float", "dynamic", "static"]
CACHES = ["rows", "strips", "int8"]
OUTPUTS = ["query_latent", "query_rope", "latent_cache", "rope_cache", "normed_query"]


def in_strips(matrix, rows=16):
    """`[…, r, w]` as `[…, ⌈w/c⌉, r, c]`, with zeros up to a multiple of `rows`."""
    columns = 32 // matrix.itemsize
    matrix = pad(matrix, (0, -matrix.shape[-1] % columns, 0, -matrix.shape[-2] % rows))
    return matrix.unflatten(-1, (-1, columns)).transpose(-2, -3).contiguous()


def slots_of(cache, width):
    """`[slots, width]`, from a cache of either layout."""
    rows = cache.transpose(1, 2).flatten(2) if cache.ndim == 4 else cache
    return rows.flatten(0, 1)[:, :width]


def _rms(values, weight):
    return values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.double()


def _rotated(values, cos, sin):
    first, second = values.chunk(2, -1)
    return values * cos.double() + torch.cat([-second, first], -1) * sin.double()


@dataclass
class Sizes:
    hidden: int = 200
    rank: int = 96
    latent: int = 64
    rope: int = 16
    plain: int = 32
    heads: int = 3
    page_size: int = 8


class Projection:
    def __init__(self, memory, tokens, mode, cache, dtype=torch.bfloat16, sizes=None):
        self.sizes = sizes = sizes or Sizes()
        self.mode, self.dtype, self.matrices = mode, dtype, {}
        pages = tokens // sizes.page_size + 2
        slots = torch.randperm(pages * sizes.page_size)[:tokens].int()
        slots[1::5] = -1
        coded = torch.int8 if cache == "int8" else dtype

        def pages_of(width, dtype):
            rows = torch.empty(pages, sizes.page_size, width, dtype=dtype)
            return memory.poisoned((rows if cache == "rows" else in_strips(rows, 1)).shape, dtype)

        self.arguments = {
            "query_latent": memory.poisoned((tokens, sizes.heads, sizes.latent), coded),
            "query_rope": memory.poisoned((tokens, sizes.heads, sizes.rope), dtype),
            "latent_cache": pages_of(sizes.latent, coded),
            "rope_cache": pages_of(sizes.rope, dtype),
            "normed_query": memory.poisoned((tokens, sizes.rank), dtype),
            "x": memory.random((tokens, sizes.hidden), dtype),
            "slots": slots,
            "cos": memory.random((tokens, sizes.rope), dtype, 0.5),
            "sin": memory.random((tokens, sizes.rope), dtype, 0.5),
            "head_weight": memory.random(
                (sizes.heads, sizes.plain, sizes.latent), dtype, sizes.plain**-0.5
            ),
            "query_norm": memory.random((sizes.rank,), dtype),
            "latent_norm": memory.random((sizes.latent,), dtype),
            "query_bias": None if mode == "float" else memory.random((sizes.rank,), dtype, 0.3),
        }
        self._add_weight(memory, "down", sizes.latent + sizes.rope + sizes.rank, sizes.hidden)
        self._add_weight(memory, "up", sizes.heads * (sizes.plain + sizes.rope), sizes.rank)
        if cache == "int8":
            self.arguments["cache_scale"] = torch.tensor([0.02]).to(dtype)
            self.arguments["query_scales"] = (20 + 30 * torch.rand(sizes.heads)).to(dtype)

    def _add_weight(self, memory, name, channels, depth):
        matrix = (torch.randn(channels, depth) * depth**-0.5).to(self.dtype)
        given = {}
        if self.mode != "float":
            matrix = torch.randint(-128, 128, (channels, depth), dtype=torch.int8)
            given["scales"] = (0.5 + torch.rand(channels)) / (74 * depth**0.5)
        if self.mode == "static":
            given["x_scale"], given["x_offset"] = (
                torch.tensor([0.023]).to(self.dtype),
                torch.tensor([-9], dtype=torch.int8),
            )
            given["scales"] *= 0.023
            given["bias"] = 9 * matrix.sum(1).int() + torch.randint(-999, 999, (channels,)).int()
        given["weight"], self.matrices[name] = in_strips(matrix), matrix.double()
        self.arguments |= {f"{name}_{key}": memory.put(tensor) for key, tensor in given.items()}

    def _product(self, name, values):
        """Returns it, rounded, and how far a change of one unit in one input can move it."""
        given, matrix = self.arguments, self.matrices[name]
        if self.mode == "float":
            return (values.to(self.dtype).double() @ matrix.T).to(self.dtype).double(), 0
        step, factor = (
            values.abs().amax(-1, keepdim=True).float() / 127,
            given[f"{name}_scales"].double(),
        )
        if self.mode == "static":
            codes = (
                values.float() / given[f"{name}_x_scale"].float() + given[f"{name}_x_offset"]
            ).half()
            sums = codes.round().clamp(-128, 127).double() @ matrix.T + given[f"{name}_bias"]
        else:
            sums, factor = (
                (values.float() / step).nan_to_num().round().double() @ matrix.T,
                factor * step,
            )
        return (sums * factor).to(self.dtype).double(), 128 * factor.max()

    def expected(self):
        given, sizes = self.arguments, self.sizes
        joined, _ = self._product("down", given["x"].double())
        latent, key, z = joined.split([sizes.latent, sizes.rope, sizes.rank], 1)
        z = _rms(z, given["query_norm"]) + (
            0 if self.mode == "float" else given["query_bias"].double()
        )
        query, unit = self._product("up", z)
        plain, rope = query.unflatten(1, (sizes.heads, -1)).split([sizes.plain, sizes.rope], 2)
        return unit, {
            "query_latent": torch.einsum("thk,hkn->thn", plain, given["head_weight"].double()),
            "query_rope": _rotated(rope, given["cos"][:, None], given["sin"][:, None]),
            "latent_cache": _rms(latent, given["latent_norm"]),
            "rope_cache": _rotated(key, given["cos"], given["sin"]),
            "normed_query": z,
        }

    def check(self):
        """An earlier rounding may fall the other way. Few do, so the mean error stays small."""
        given, (unit, expected) = self.arguments, self.expected()
        slots, eps = given["slots"].long(), torch.finfo(self.dtype).eps
        for name, exact in expected.items():
            got = given[name]
            if name.endswith("cache"):
                rows, exact = slots_of(got, exact.shape[-1]), exact[slots >= 0]
                got, others = rows[slots[slots >= 0]], ~torch.isin(torch.arange(len(rows)), slots)
                assert (bits(rows[others]) == 0xFF).all()
            slack = 2 * eps * exact.abs().max() + (6 * unit if name.startswith("query") else 0)
            if got.dtype is torch.int8:
                scale = (
                    given["query_scales"].double()[:, None]
                    if name == "query_latent"
                    else 1 / given["cache_scale"].double()
                )
                errors = (got - (exact * scale).clamp(-128, 127)).abs()
                assert (errors <= 0.5 + slack * scale).all()
                assert errors.numel() < 200 or errors.mean() < 0.33
            else:
                assert_rounded(got, exact, slack)
                errors = (got - exact).abs()
                assert errors.numel() < 200 or errors.mean() < eps * exact.abs().mean() + unit / 20

    def run_and_check(self):
        ops.project_latent(**self.arguments)
        self.check()


def check_head_linear(memory, tokens, heads, depth, channels, dtype, layout):
    x, weight = (
        memory.sliced((tokens, heads, depth), dtype),
        torch.randn(heads, depth, channels).to(dtype),
    )
    given = {
        "columns": lambda: memory.put(weight),
        "rows": lambda: memory.put(weight.mT).mT,
        "strips": lambda: memory.put(in_strips(weight)),
    }[layout]()
    out = memory.poisoned((tokens, heads, channels), dtype)
    ops.head_linear(out, x, given)
    exact = torch.einsum("thk,hkn->thn", x.double(), weight.double())
    assert_rounded(out, exact, slack=4e-7 * (depth + 10))
