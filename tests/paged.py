"""Builds a batch of attention requests over a hostile paged cache."""

import itertools

import pytest
import torch

import references
from harness import CPU_LEVELS, FP8S, assert_rounded, is_poison
from tilewright import ops

LAYOUTS = ["packed", "hnd", "nhd"]
JUNK_PAGE = 2**30

# Small batches go to the GPU's decode kernel. Query rows that no request owns make one look large.
each_kernel = pytest.mark.parametrize(
    "anywhere", [*CPU_LEVELS, "cuda", "cuda_prefill"], indirect=True
)
_ROWS_FOR_PREFILL = 4400


def allowed_error(expected, query_dtype, cache_dtype, on_gpu):
    """For the result before it is stored, and for the log-sum-exp.

    A weight inherits its logit's error, and may be rounded to the type that multiplies values.
    Those roundings are independent: 3 units of their spread is 7 standard deviations.
    """
    in_fp8 = on_gpu and query_dtype is cache_dtype is torch.float8_e4m3fn
    unit = 2**-8 if query_dtype is torch.bfloat16 or query_dtype in FP8S else 0
    unit = 2**-4 if in_fp8 else 2**-11 if on_gpu and query_dtype is torch.float16 else unit
    error = 2**-21 * (expected.terms[..., None] + 4) * expected.magnitude
    error += unit * expected.magnitude.minimum(3 * expected.spread)
    if not in_fp8:
        return error, 2e-4
    # The tensor cores keep about 14 bits of a sum of fp8 products.
    error += (2**-7 + 2**-12 * expected.terms[..., None]) * (expected.out.abs() + expected.spread)
    return error, 2e-4 + 2**-12 * expected.terms


def assert_stored(out, exact, error):
    """`out` is `exact` in its own dtype, which saturates if it is fp8."""
    if out.dtype not in FP8S:
        return assert_rounded(out, exact, slack=error)
    largest = torch.finfo(out.dtype).max
    return assert_rounded(out, exact.clamp(-largest, largest), slack=error, roundings=1.07)


def assert_nvfp4(data, scales, first_row, global_scale, exact, error):
    """Each block's scale is the nearest to its own, and each code the nearest under that scale."""
    exact, error = (each.flatten(1).unflatten(1, (-1, 16)) for each in (exact, error))
    rows = range(first_row, first_row + len(data))
    offsets = references.nvfp4_scale_offsets(rows, exact.shape[1], data.device)
    own = scales.view(torch.uint8).flatten()[offsets].view(scales.dtype)
    assert_stored(own, global_scale * exact.abs().amax(2) / 6, global_scale * error.amax(2) / 6)
    step = own.double().unsqueeze(2) / global_scale
    got = references.nvfp4_codes(data).view_as(exact)
    grid = torch.tensor(references.E2M1, device=data.device)
    best = (exact.abs().unsqueeze(3) - grid * step.unsqueeze(3)).abs().amin(3)
    assert ((got * step - exact).abs() <= best + 2 * error + 1e-6 * step).all()
    assert not got[own.float() == 0].any()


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
        aligned=True,
    ):
        self.memory, self.lengths, self.page_size = memory, lengths, page_size
        self.cache_dtype, self.value_size = cache_dtype or dtype, sizes[1]
        scales = (0.5, 0.3) if self.cache_dtype in FP8S else (1.0, 1.0)
        self.cache_options = {
            "layout": "packed" if layout == "packed" else "rows",
            "key_scale": scales[0],
            "value_scale": scales[1],
        }
        starts = [0, *itertools.accumulate(queries for queries, _ in lengths)]
        self.query_starts = memory.put(torch.tensor(starts, dtype=torch.int32))
        self.key_counts = memory.put(torch.tensor([keys for _, keys in lengths], dtype=torch.int32))
        spare = _ROWS_FOR_PREFILL // heads[0] + 33 * len(lengths) + 1
        tokens = starts[-1] + (spare if memory.back_end == "cuda_prefill" else 0)
        margin = 16 if memory.on_gpu and aligned else 3
        self.padded_query = memory.sliced((tokens, heads[0], sizes[0]), dtype, margin)
        self.query = self.padded_query[: starts[-1]]
        self.page_options = {}
        dtype = torch.bfloat16 if dtype in FP8S else dtype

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

    def new_output(self, dtype, *width):
        return self.memory.poisoned((*self.padded_query.shape[:2], *width), dtype)

    def attend(self, out_dtype=None, out=None, **options):
        if out is None:
            own = torch.bfloat16 if self.query.dtype in FP8S else self.query.dtype
            out = self.new_output(out_dtype or own, self.value_size)
        tables = (self.page_table, self.query_starts, self.key_counts)
        options |= self.cache_options | self.page_options
        ops.paged_attention(out, self.padded_query, *self.caches, *tables, **options)
        assert is_poison(out[len(self.query) :])
        return out[: len(self.query)]

    def list_pages(self):
        """Switches to one list of pages, and counts of the keys in each request's last."""
        pages = (self.key_counts + self.page_size - 1) // self.page_size
        owned = torch.arange(self.page_table.shape[1]) < pages[:, None]
        self.page_table = self.memory.put(self.page_table[owned])
        self.key_counts = self.memory.put((self.key_counts - 1) % self.page_size + 1)
        self.page_options = {"page_starts": torch.nn.functional.pad(pages.cumsum(0), (1, 0))}

    def make_latent(self):
        """Switches to values that are the first channels of the keys."""
        self.caches[1] = self.caches[0][..., : self.value_size]
        self.values = [keys[..., : self.value_size] for keys in self.keys]
        self.cache_options["value_scale"] = self.cache_options["key_scale"]
        return self

    def make_classic(self):
        """Switches from row-major caches to vLLM's classic ones."""
        keys, values = self.caches
        keys = keys.unflatten(3, (-1, 16 // keys.itemsize))
        self.caches = [self.memory.put(each.transpose(2, 3)) for each in (keys, values)]
        return self

    def as_stored(self, tensor, scale):
        if self.cache_dtype not in FP8S:
            return tensor.to(self.cache_dtype)
        return references.to_fp8(tensor, self.cache_dtype, scale).double() * scale

    def expected(self, scale=None, causal=True, causal_flags=None, **options):
        """The result and its allowed error, and then the same for the log-sum-exp."""
        queries = self.query.split([count for count, _ in self.lengths])
        parts = [
            references.attention(
                query,
                self.as_stored(self.keys[request], self.cache_options["key_scale"]),
                self.as_stored(self.values[request], self.cache_options["value_scale"]),
                self.query.shape[2] ** -0.5 if scale is None else scale,
                causal if causal_flags is None else bool(causal_flags[request]),
                **options,
            )
            for request, query in enumerate(queries)
        ]
        whole = references.Attended(*map(torch.cat, zip(*parts, strict=True)))
        errors = allowed_error(whole, self.query.dtype, self.cache_dtype, self.memory.on_gpu)
        return whole.out, errors[0], whole.log_sum_exp, errors[1]

    def verify(self, out, log_sum_exp=None, **options):
        exact, error, total, total_error = self.expected(**options)
        assert_stored(out, exact, error)
        if log_sum_exp is not None:
            assert_rounded(log_sum_exp[: len(out)], total, slack=total_error, roundings=8)

    def check(self, **options):
        log_sum_exp = self.new_output(torch.float32)
        out = self.attend(log_sum_exp=log_sum_exp, **options)
        if self.lengths:
            self.verify(out, log_sum_exp, **options)
