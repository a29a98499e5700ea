"""Builds a batch of attention requests over a hostile paged cache."""

import itertools

import torch

import references
from harness import FP8S, assert_rounded
from tilewright import ops

LAYOUTS = ["packed", "hnd", "nhd"]
JUNK_PAGE = 2**30


def empty_cache(memory, layout, shape, dtype):
    """`shape` is `[pages, heads, page_size, size]`. Every slot holds NaN."""
    if layout != "nhd":
        return memory.poisoned(shape, dtype)
    return memory.poisoned((shape[0], shape[2], shape[1], shape[3]), dtype).transpose(1, 2)


class Batch:
    """Pages are shuffled, unused slots hold NaN, and unused table entries are out of range.

    `lengths` gives each request's number of queries and of keys.
    """

    def __init__(
        self,
        memory,
        lengths,
        heads=(4, 2),
        sizes=(64, 64),
        page_size=16,
        dtype=torch.bfloat16,
        cache_dtype=None,
        layout="packed",
    ):
        self.memory, self.lengths, self.page_size = memory, lengths, page_size
        self.cache_dtype = cache_dtype or dtype
        scales = (0.5, 0.3) if cache_dtype in FP8S else (1.0, 1.0)
        self.cache_options = {
            "layout": "packed" if layout == "packed" else "rows",
            "key_scale": scales[0],
            "value_scale": scales[1],
        }
        starts = [0, *itertools.accumulate(queries for queries, _ in lengths)]
        self.query_starts = memory.put(torch.tensor(starts, dtype=torch.int32))
        self.key_counts = memory.put(torch.tensor([keys for _, keys in lengths], dtype=torch.int32))
        self.query = memory.sliced((starts[-1], heads[0], sizes[0]), dtype)

        pages = [-(-keys // page_size) for _, keys in lengths]
        table = torch.full((len(lengths), max(pages, default=0) + 1), JUNK_PAGE, dtype=torch.int32)
        for row, owned in zip(table, torch.randperm(sum(pages)).split(pages), strict=True):
            row[: len(owned)] = owned
        self.page_table = memory.put(table)
        self.caches = [
            empty_cache(memory, layout, (sum(pages), heads[1], page_size, size), self.cache_dtype)
            for size in sizes
        ]
        self.keys, self.values = (
            [torch.randn(keys, heads[1], size).to(dtype) for _, keys in lengths] for size in sizes
        )
        for request in range(len(lengths)):
            self.store(request)

    def slots(self, request):
        positions = torch.arange(self.lengths[request][1])
        pages = self.page_table[request][positions // self.page_size].long()
        return pages * self.page_size + positions % self.page_size

    def store(self, request, keys=None, values=None):
        """Writes the request's own keys and values, unless others are given."""
        keys = self.keys[request] if keys is None else keys
        values = self.values[request] if values is None else values
        ops.write_kv_cache(*self.caches, keys, values, self.slots(request), **self.cache_options)

    def attend(self, out_dtype=None, **options):
        shape = (*self.query.shape[:2], self.caches[1].shape[3])
        out = self.memory.poisoned(shape, out_dtype or self.query.dtype)
        tables = (self.page_table, self.query_starts, self.key_counts)
        ops.paged_attention(out, self.query, *self.caches, *tables, **self.cache_options, **options)
        return out

    def as_stored(self, tensor, scale):
        if self.cache_dtype not in FP8S:
            return tensor.to(self.cache_dtype)
        return references.to_fp8(tensor, self.cache_dtype, scale).double() * scale

    def verify(self, out, log_sum_exp=None, scale=None, causal=True, causal_flags=None, **options):
        starts = self.query_starts.tolist()
        for request, rows in enumerate(map(slice, starts, starts[1:])):
            expected, expected_total, magnitude, terms = references.attention(
                self.query[rows],
                self.as_stored(self.keys[request], self.cache_options["key_scale"]),
                self.as_stored(self.values[request], self.cache_options["value_scale"]),
                self.query.shape[2] ** -0.5 if scale is None else scale,
                causal if causal_flags is None else bool(causal_flags[request]),
                **options,
            )
            # A weight inherits its logit's f32 error. With bf16 queries it may be rounded to bf16.
            error = 2**-21 * (terms[..., None] + 4)
            error += 2**-8 if self.query.dtype is torch.bfloat16 else 0
            assert_rounded(out[rows], expected, slack=error * magnitude)
            if log_sum_exp is not None:
                assert_rounded(log_sum_exp[rows], expected_total, slack=2e-4, roundings=8)

    def check(self, **options):
        log_sum_exp = self.memory.poisoned(self.query.shape[:2], torch.float32)
        self.verify(self.attend(log_sum_exp=log_sum_exp, **options), log_sum_exp, **options)
