"""Cases for FlashInfer's entry points, as vLLM calls them, checked against the f64 reference."""

import functools
import itertools
import math
from dataclasses import dataclass

import torch

import references
from harness import assert_rounded
from paged import allowed_error, assert_nvfp4, assert_stored
from tilewright.compat import flashinfer

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PAGE_SIZE, KV_HEADS, SIZE = 16, 8, 128
SCALE = SIZE**-0.5
_STORED_SCALE = 1 / 8  # What an fp8 query or cache is multiplied by.

# Of the query, the cache and the output.
DTYPES = [
    (BF16, BF16, BF16),
    (BF16, E4M3, BF16),
    (E4M3, E4M3, BF16),
    (E4M3, E4M3, E4M3),
    (E4M3, E4M3, "nvfp4"),
]


@dataclass(frozen=True)
class Case:
    prefill: bool
    dtypes: tuple
    batch: int
    heads: int
    window_left: int
    has_sinks: bool

    def __str__(self):
        dtypes = "-".join(str(each).removeprefix("torch.") for each in self.dtypes)
        kind = "prefill" if self.prefill else "decode"
        return f"{kind}-{dtypes}-{self.batch}-{self.heads}-{self.window_left}-{self.has_sinks}"


CASES = [
    Case(*values)
    for values in itertools.product(
        [False, True], DTYPES, [4, 12], [64, 40], [-1, 127], [True, False]
    )
]


def _random(shape, dtype, device, generator=None):
    values = torch.randn(shape, dtype=BF16, device=device, generator=generator)
    return values.mul_(1 / _STORED_SCALE).to(dtype) if dtype is E4M3 else values


@functools.lru_cache(2)
def _cache(pages, dtype, device):
    """Tests share it, so its values must not depend on which of them ran first."""
    generator = torch.Generator(device).manual_seed(pages)
    return _random((pages, 2, KV_HEADS, PAGE_SIZE, SIZE), dtype, device, generator)


def _starts(counts):
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


class Problem:
    """The last request has the most queries and earlier keys, and starts in the last page."""

    def __init__(self, case, device, pages, most_queries, most_earlier):
        self.case = case
        queries = torch.randint(1, most_queries, (case.batch,)) if case.prefill else 1
        self.queries = queries * torch.ones(case.batch, dtype=torch.int32)
        self.queries[-1] = most_queries if case.prefill else 1
        earlier = torch.randint(1, most_earlier, (case.batch,))
        earlier[-1] = most_earlier
        self.lengths = (earlier + self.queries).int().to(device)
        self.query_starts = _starts(self.queries).to(device)
        self.query = _random((int(self.queries.sum()), case.heads, SIZE), case.dtypes[0], device)
        self.cache = _cache(pages, case.dtypes[1], device)
        self.query_scale, self.cache_scale = (
            _STORED_SCALE if dtype is E4M3 else 1.0 for dtype in case.dtypes[:2]
        )
        self.page_counts = (self.lengths + PAGE_SIZE - 1) // PAGE_SIZE
        shape = (case.batch, int(self.page_counts.max()))
        self.table = torch.randint(pages, shape, dtype=torch.int32, device=device)
        self.table[-1, 0] = self.table[-1, -1] = pages - 1
        self.sinks = 5 * torch.rand(case.heads, device=device) if case.has_sinks else None
        self.workspace = torch.full((256,), -1, dtype=torch.int8, device=device)

    def expected(self, soft_cap=0.0):
        parts = []
        for query, pages, length in zip(
            self.query.split(self.queries.tolist()), self.table, self.lengths.tolist(), strict=True
        ):
            stored = self.cache.view(torch.uint8)[pages].view(self.cache.dtype)
            keys, values = stored.double().permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]
            parts.append(
                references.attention(
                    query.double() * self.query_scale,
                    keys * self.cache_scale,
                    values * self.cache_scale,
                    SCALE,
                    window=self.case.window_left + 1,
                    soft_cap=soft_cap,
                    sinks=self.sinks,
                )
            )
        return references.Attended(*map(torch.cat, zip(*parts, strict=True)))

    def by_trtllm(self, out_scale=1.0, **options):
        shared = {
            "query": self.query,
            "kv_cache": self.cache,
            "workspace_buffer": self.workspace,
            "block_tables": self.table,
            "seq_lens": self.lengths,
            "bmm1_scale": self.query_scale * self.cache_scale * SCALE,
            "bmm2_scale": self.cache_scale * out_scale,
            "window_left": self.case.window_left,
            "sinks": self.sinks,
        } | options
        longest = self.table.shape[1] * PAGE_SIZE
        if not self.case.prefill:
            return flashinfer.decode.trtllm_batch_decode_with_kv_cache(
                max_seq_len=longest, **shared
            )
        return flashinfer.prefill.trtllm_batch_context_with_kv_cache(
            max_q_len=int(self.queries.max()),
            max_kv_len=longest,
            batch_size=self.case.batch,
            cum_seq_lens_q=self.query_starts,
            cum_seq_lens_kv=_starts(self.page_counts),
            **shared,
        )

    def planned(self, wrapper, **options):
        owned = torch.arange(self.table.shape[1]).to(self.table) < self.page_counts[:, None]
        lists = (self.query_starts, _starts(self.page_counts), self.table[owned])
        sizes = (self.case.heads, KV_HEADS, SIZE, PAGE_SIZE)
        defaults = {
            "causal": True,
            "window_left": self.case.window_left,
            "q_data_type": self.query.dtype,
            "kv_data_type": self.cache.dtype,
        }
        wrapper.plan(*lists, (self.lengths - 1) % PAGE_SIZE + 1, *sizes, **defaults | options)
        return wrapper

    def errors(self, expected):
        return allowed_error(expected, self.query.dtype, self.cache.dtype, self.query.is_cuda)

    def check_trtllm(self, expected):
        dtype, error = self.case.dtypes[2], self.errors(expected)[0]
        largest = expected.out.abs().max().float()
        if dtype == "nvfp4":
            tokens, heads, _ = self.query.shape
            data = self.query.new_empty((tokens, heads, SIZE // 2), dtype=torch.uint8)
            scales = self.query.new_empty((math.ceil(tokens / 128) * 128, heads * SIZE // 16))
            gain = 448 * 6 / float(largest)
            self.by_trtllm(out=flashinfer.utils.FP4Tensor(data, scales), o_sf_scale=gain)
            return assert_nvfp4(data, scales, 0, gain, expected.out, error)
        gain = 44.8 / largest if dtype is E4M3 else 1.0  # A tensor, and a float.
        out = torch.empty_like(self.query, dtype=dtype)
        assert self.by_trtllm(gain, out=out) is out
        return assert_stored(out, gain * expected.out, gain * error)

    def check_wrapper(self, expected, soft_cap=None):
        kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        kind = flashinfer.BatchAttentionWithAttentionSinkWrapper if self.case.has_sinks else kind
        wrapper = kind(float_workspace_buffer=self.workspace, kv_layout="HND", backend="fa2")
        out, total = self.planned(wrapper, sm_scale=SCALE, logits_soft_cap=soft_cap).run(
            self.query,
            self.cache,
            self.sinks,
            SCALE,
            q_scale=self.query_scale,
            k_scale=self.cache_scale,
            v_scale=self.cache_scale,
            out=torch.empty_like(self.query, dtype=BF16),
            return_lse=True,
        )
        error, total_error = self.errors(expected)
        assert_stored(out, expected.out, error)
        assert_rounded(total * math.log(2), expected.log_sum_exp, slack=total_error, roundings=8)

    def check(self):
        expected = self.expected()
        self.check_trtllm(expected)
        self.check_wrapper(expected)
        if not self.case.prefill:
            self.check_wrapper(self.expected(soft_cap=50.0), soft_cap=50.0)
