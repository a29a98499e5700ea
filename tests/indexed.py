"""Inputs and a float64 reference for the lightning indexer."""

import torch

from tilewright import ops

DTYPES = [torch.bfloat16, torch.float16, torch.int8]


def scores_of(query, weights, keys, query_scales=None, key_scales=None):
    """`[queries, keys]`, and the sum of each score's terms without their signs."""
    dots = (query.double() @ keys.double().T).relu()
    weights = weights.double()
    if query.dtype is torch.int8:
        weights = (weights * query_scales.double()).half().double()
        dots = (dots / 1024).half().double() * key_scales.double()
    terms = weights[..., None] * dots
    return terms.sum(1).nan_to_num(-torch.inf, torch.inf, -torch.inf), terms.abs().sum(1)


class Request:
    """With `exact`, every score is exact in f32 and many are equal, so the order is certain."""

    def __init__(self, queries, keys, heads, size, dtype, exact=True):
        self.exact = exact
        self.query, self.keys = (self._codes(dtype, *n, size) for n in [(queries, heads), (keys,)])
        self.weights = self._floats(queries, heads).to(dtype if dtype.itemsize == 2 else torch.half)
        self.query_scales = self.key_scales = None
        if dtype is torch.int8:
            self.query_scales = self._floats(queries, heads).half()
            self.key_scales = self._floats(keys).abs().half()

    def _floats(self, *shape):
        return torch.randint(-2, 4, shape) / 2 if self.exact else torch.randn(shape)

    def _codes(self, dtype, *shape):
        if dtype is torch.int8 and not self.exact:
            return torch.randint(-128, 128, shape, dtype=dtype)
        return (2 * self._floats(*shape)).to(dtype)

    def check(self, positions, causal=True):
        assert positions.dtype is torch.int32
        assert len(positions) == len(self.query)
        scores, sizes = scores_of(
            self.query, self.weights, self.keys, self.query_scales, self.key_scales
        )
        for i, row in enumerate(positions.cpu().long()):
            visible = max(len(self.keys) - (len(positions) - 1 - i if causal else 0), 0)
            best, order = scores[i, :visible].sort(descending=True, stable=True)
            got = row[:visible]
            assert (row[visible:] == -1).all()
            if self.exact:
                assert torch.equal(got, order[: len(got)])
            elif visible:
                assert len(got.unique()) == len(got)
                assert 0 <= got.min() <= got.max() < visible
                assert (scores[i, got] - best[: len(got)]).abs().max() <= 2e-6 * sizes[i].max()


def joined(requests, name):
    parts = [getattr(request, name) for request in requests]
    return None if parts[0] is None else torch.cat(parts)


def padded(requests, name, length):
    """`[requests, length, …]`, in which the padding is NaN or the largest code."""
    parts = [getattr(request, name) for request in requests]
    if parts[0] is None:
        return None
    filler = torch.nan if parts[0].is_floating_point() else 127
    result = parts[0].new_full((len(parts), length, *parts[0].shape[1:]), filler)
    for row, part in zip(result, parts, strict=True):
        row[: len(part)] = part
    return result


def lengths(requests, name):
    return torch.tensor([len(getattr(request, name)) for request in requests], dtype=torch.int32)


def paged(requests, page_size):
    """Shuffled pages of keys and of their scales, and a table whose unused entries are wrong."""
    counts = lengths(requests, "keys")
    columns = int(counts.max()) // page_size + 1
    table = torch.randperm(len(requests) * columns)
    keys, scales = (padded(requests, name, columns * page_size) for name in ("keys", "key_scales"))
    keys, scales = (
        None if each is None else each.unflatten(1, (-1, page_size)).flatten(0, 1)[table.argsort()]
        for each in (keys, scales)
    )
    unused = torch.arange(columns) * page_size >= counts[:, None]
    return keys, scales, table.view(-1, columns).masked_fill(unused, 2**30).int()


def check_selection(memory, requests, count, page_size=16, causal=True):
    keys, key_scales, table = paged(requests, page_size)
    query, counts = joined(requests, "query"), lengths(requests, "query")
    positions = memory.poisoned((len(query), count), torch.int32).fill_(-7)
    ops.select_keys(
        positions,
        memory.put(query),
        memory.put(joined(requests, "weights")),
        memory.put(keys),
        memory.put(table),
        lengths(requests, "keys"),
        query_ends=counts.cumsum(0),
        causal=causal,
        query_scales=joined(requests, "query_scales"),
        key_scales=key_scales,
    )
    for request, rows in zip(requests, positions.split(counts.tolist()), strict=True):
        request.check(rows, causal)
    return positions
