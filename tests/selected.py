"""Builds a call of `sparse_attention` over caches in which every key not selected is NaN."""

import itertools
import math

import torch
from torch.nn.functional import pad

import references
from harness import assert_rounded, refused
from paged import JUNK_PAGE, allowed_error
from tilewright import ops

# Values in the keys; the same with the rope in a cache of its own; values in one too; DeepSeek-V4.
FORMS = ["latent", "rope", "apart", "packed"]


def _packed(memory, rows, page_size):
    """The pages that hold `rows`, and the rows that those stand for."""
    unused = rows.isnan().any(1)
    rows = rows.nan_to_num() * (2.0 ** torch.randint(-3, 2, (len(rows), 8))).repeat_interleave(
        64, 1
    )
    values, rope, scales = references.quantize_latent(rows.bfloat16())
    decoded = values.double() * (2.0 ** (scales.double() - 127)).repeat_interleave(64, 1)
    data = torch.cat([values.view(torch.uint8), rope.contiguous().view(torch.uint8)], 1)
    scales = pad(scales, (0, 1), value=255)
    data[unused], scales[unused] = 255, 255
    pages = torch.cat([each.view(len(rows) // page_size, -1) for each in (data, scales)], 1)
    pages = pad(pages, (0, -pages.shape[1] % 576), value=255)
    return memory.put(pages), torch.cat([decoded, rope.double()], 1)


class Selected:
    """Indices are random slots, with repeats and with -1 among them, until a method changes that.

    `sizes` are those of a value and of the rest of its key.
    """

    def __init__(
        self,
        memory,
        tokens,
        heads,
        count,
        form,
        dtype=torch.bfloat16,
        page_size=16,
        sizes=(512, 64),
    ):
        self.memory, self.form, self.dtype, self.page_size = memory, form, dtype, page_size
        self.value_size, self.key_size = (512, 512) if form == "packed" else (sizes[0], sum(sizes))
        self.query = memory.sliced((tokens, heads, self.key_size), dtype, 16)
        self.slot_count = (2 * count // page_size + 1) * page_size
        self.indices = self.random_indices(count, self.slot_count)
        self.options, self.requests, self.extra = {}, None, None

    def random_indices(self, count, limit):
        indices = torch.randint(limit, (len(self.query), count), dtype=torch.int32)
        return indices.masked_fill(torch.rand(indices.shape) < 0.1, -1)

    def add_extra(self, count, page_size, **options):
        slots = (2 * count // page_size + 1) * page_size
        self.extra = (slots, page_size)
        self.options |= {"extra_indices": self.random_indices(count, slots), **options}
        return self

    def in_requests(self, lengths, paged=True, padded=False, block_size=1, causal=True):
        """`lengths` are each request's numbers of queries and keys. Indices become positions."""
        queries, keys = (
            torch.tensor(each, dtype=torch.int32) for each in zip(*lengths, strict=True)
        )
        self.options |= {"block_size": block_size, "causal": causal}
        if padded:
            starts = torch.arange(len(lengths)) * (len(self.query) // len(lengths))
            self.options["query_counts"] = queries
        else:
            starts = self.options["query_starts"] = pad(queries.cumsum(0), (1, 0))
        pages = (keys + self.page_size - 1) // self.page_size
        self.slot_count = (int(pages.sum()) + 1) * self.page_size
        if paged:
            table = torch.full((len(lengths), int(pages.max()) + 1), JUNK_PAGE, dtype=torch.int32)
            owned = torch.arange(table.shape[1]) < pages[:, None]
            table[owned] = torch.randperm(int(pages.sum()), dtype=torch.int32)
            slots = (
                table[:, :, None].long() * self.page_size + torch.arange(self.page_size)
            ).flatten(1)
            self.options |= {"page_table": table, "key_counts": keys}
        else:
            key_starts = self.options["key_starts"] = pad(keys.cumsum(0), (1, 0))
            slots = [torch.arange(*ends) for ends in itertools.pairwise(key_starts.tolist())]
        # For each token, the slots of the positions that it sees.
        self.requests = [torch.arange(0)] * len(self.query)
        for start, own, (n, key_count) in zip(starts, slots, lengths, strict=False):
            for i in range(n):
                self.requests[start + i] = own[: max(key_count - (n - 1 - i) * causal, 0)]
        self.indices = self.random_indices(self.indices.shape[1], int(keys.max()) // block_size + 1)
        return self

    def _slots(self, indices, counts, block_size=1):
        """Those that each token selects."""
        for token, row in enumerate(indices.long()):
            count = len(row) if counts is None else counts[token * len(counts) // len(indices)]
            seen = None if self.requests is None else self.requests[token]
            count = count if seen is None else min(count, -(-len(seen) // block_size))
            blocks = row[: max(count, 0)]
            chosen = (blocks[blocks >= 0, None] * block_size + torch.arange(block_size)).flatten()
            yield chosen if seen is None else seen[chosen[chosen < len(seen)]]

    def _cache(self, selections, slot_count, page_size, width):
        """A cache, and the rows of it that each token selects."""
        rows = torch.full((slot_count, width), math.nan, dtype=self.dtype)
        used = torch.cat([torch.arange(0), *selections]).unique()
        rows[used] = torch.randn(len(used), width).to(self.dtype)
        if self.form == "packed":
            cache, rows = _packed(self.memory, rows, page_size)
        else:
            cache = self.memory.put(rows.view(-1, page_size, width))
        return cache, [rows[slots] for slots in selections]

    def arguments(self, **options):
        """Those of the op, and each token's keys and values."""
        given = {"query": self.query, "indices": self.indices} | self.options | options
        size = self.value_size
        slots = list(
            self._slots(self.indices, given.get("index_counts"), given.get("block_size", 1))
        )
        cache, keys = self._cache(slots, self.slot_count, self.page_size, self.key_size)
        given |= {"key_cache": cache, "value_cache": cache[..., :size]}
        if self.form == "packed":
            given |= {"value_cache": None, "page_size": self.page_size}
        elif self.form != "latent":
            latent, rope = (self.memory.put(each) for each in cache.tensor_split([size], 2))
            given |= {"key_cache": latent, "value_cache": latent, "rope_cache": rope}
            given |= {"query": self.query[..., :size], "query_rope": self.query[..., size:]}
        if self.extra:
            more = list(self._slots(given["extra_indices"], given.get("extra_counts")))
            given["extra_cache"], more = self._cache(more, *self.extra, self.key_size)
            given["extra_page_size"] = self.extra[1] if self.form == "packed" else 0
            keys = [torch.cat(pair) for pair in zip(keys, more, strict=True)]
        values = [each[:, :size] for each in keys]
        if self.form == "apart":
            given["value_cache"], values = self._cache(slots, self.slot_count, self.page_size, size)
        given["out"] = self.memory.poisoned((*self.query.shape[:2], size), self.dtype)
        given["log_sum_exp"] = self.memory.poisoned(self.query.shape[:2], torch.float32)
        return given, list(zip(keys, values, strict=True))

    def verify(self, out, log_sum_exp, selected, scale=None, sinks=None):
        scale = self.key_size**-0.5 if scale is None else scale
        parts = [
            references.attention(query[None], keys[:, None], values[:, None], scale, causal=False)
            for query, (keys, values) in zip(self.query, selected, strict=True)
        ]
        whole = references.Attended(*map(torch.cat, zip(*parts, strict=True)))
        error, total_error = allowed_error(whole, self.dtype, self.dtype, self.memory.on_gpu)
        total = whole.log_sum_exp
        share = 1.0 if sinks is None else (total - sinks.double()).sigmoid().nan_to_num()[..., None]
        assert_rounded(out, whole.out * share, slack=error)
        if log_sum_exp is not None:
            total = total.masked_fill(total == -math.inf, math.inf)
            assert_rounded(log_sum_exp, total, slack=total_error, roundings=8)

    def check(self, **options):
        given, selected = self.arguments(**options)
        narrow = [torch.bfloat16] if self.form == "packed" else [torch.bfloat16, torch.float16]
        if self.memory.on_gpu and self.dtype not in narrow:
            with refused("^sparse_attention: ", given["out"], error=(ValueError, TypeError)):
                ops.sparse_attention(**given)
            return
        ops.sparse_attention(**given)
        self.verify(
            given["out"], given["log_sum_exp"], selected, given.get("scale"), given.get("sinks")
        )
