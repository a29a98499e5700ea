"""A batch of attention requests over shuffled pages that come from DRAM."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops
from tilewright.bench.case import Call, Setup, rotating


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    page_size: int = 128  # vLLM's default on a CPU.
    fp8: bool = False
    fp8_query: bool = False
    layout: str = "packed"


class Problem:
    def __init__(self, setup: Setup, shape: Shape) -> None:
        self.setup, self.shape = setup, shape
        self.layout: ops.Layout = "packed" if shape.layout == "packed" else "rows"
        query = setup.random(shape.batch * shape.queries, shape.heads, shape.size)
        self.stored_query = query.to(torch.float8_e4m3fn) if shape.fp8_query else query
        self.query = self.stored_query.to(setup.dtype)
        self.out = torch.empty_like(self.query)
        self.cache_dtype = torch.float8_e4m3fn if shape.fp8 else setup.dtype
        tokens = setup.random(2, shape.batch * shape.keys, shape.kv_heads, shape.size)
        self.key, self.value = tokens.to(self.cache_dtype).to(setup.dtype)
        self.cache_bytes = tokens.numel() * self.cache_dtype.itemsize
        self.copies = setup.copy_count(self.cache_bytes)

        pairs = shape.queries * (shape.keys - (shape.queries - 1) / 2)
        self.operations = int(4 * shape.batch * shape.heads * shape.size * pairs)

        self.pages = shape.batch * -(-shape.keys // shape.page_size)
        self.table = torch.randperm(self.pages, dtype=torch.int32).view(shape.batch, -1)
        self.starts = torch.arange(shape.batch + 1, dtype=torch.int32) * shape.queries
        self.counts = torch.full((shape.batch,), shape.keys, dtype=torch.int32)
        slots = self.table.unsqueeze(2) * shape.page_size + torch.arange(shape.page_size)
        self.slots = slots.flatten(1)[:, : shape.keys].flatten()

    def empty_caches(self, dtype: torch.dtype) -> list[Tensor]:
        shape = self.shape
        sizes = (self.pages, shape.kv_heads, 2 * shape.page_size, shape.size)
        if shape.layout == "NHD":
            both = torch.zeros((sizes[0], sizes[2], sizes[1], sizes[3]), dtype=dtype).transpose(
                1, 2
            )
        else:
            both = torch.zeros(sizes, dtype=dtype)
        return list(both.chunk(2, 2))

    @functools.cached_property
    def caches(self) -> list[list[Tensor]]:
        copies = [self.empty_caches(self.cache_dtype) for _ in range(self.copies)]
        for keys, values in copies:
            ops.write_kv_cache(keys, values, self.key, self.value, self.slots, layout=self.layout)
        return copies

    def through_ops(self, out: Tensor | None = None, **options: Any) -> Call:
        tensors = (self.out if out is None else out, self.stored_query)
        tables = (self.table, self.starts, self.counts)

        def attend(caches: list[Tensor]) -> None:
            keys, values = caches
            ops.paged_attention(*tensors, keys, values, *tables, layout=self.layout, **options)

        return rotating(attend, self.caches)

    def unpaged(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.shape.batch, -1, *tensor.shape[1:]).transpose(1, 2).contiguous()

    def pytorch_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.shape.queries == 1:
            # A group's heads as queries of one head: PyTorch's fastest way.
            grouped = query.view(len(query), self.shape.kv_heads, -1, self.shape.size)
            return functional.scaled_dot_product_attention(grouped, key, value).reshape_as(query)
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )

    def expected(self, dtype: torch.dtype = torch.float32) -> Tensor:
        inputs = (self.unpaged(each).to(dtype) for each in (self.query, self.key, self.value))
        return self.pytorch_attention(*inputs).transpose(1, 2).flatten(0, 1)

    def through_pytorch(self, attention: Callable[..., Tensor] | None = None) -> Call:
        attend = attention or self.pytorch_attention
        query = self.unpaged(self.query)
        copies = [(self.unpaged(self.key), self.unpaged(self.value)) for _ in range(self.copies)]
        return rotating(lambda caches: attend(query, *caches), copies)
