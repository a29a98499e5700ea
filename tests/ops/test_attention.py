import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import (
    FLOATS,
    FP8S,
    Memory,
    assert_same_bits,
    at_thread_counts,
    each_float,
    is_poison,
    refused,
    seeds,
    untouched_memory,
)
from paged import JUNK_PAGE, LAYOUTS, Batch
from tilewright import ops

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_cache = pytest.mark.parametrize("cache_dtype", [None, *FP8S], ids=["same", "e4m3", "e5m2"])

# Decode, split decode, prefill, chunked prefill, speculation, and requests with nothing to do.
MIXED = [(1, 1), (1, 13), (1, 1300), (70, 70), (0, 9), (150, 420), (3, 600), (2, 0)]

FEATURES = {
    "not_causal": lambda: {"causal": False},
    "causal_by_request": lambda: {"causal": False, "causal_flags": torch.arange(8) % 2 == 1},
    "window": lambda: {"window": 37},
    "window_of_one": lambda: {"window": 1},
    "long_window": lambda: {"window": 700},
    "window_both_ways": lambda: {"window": 50, "causal": False},
    "soft_cap": lambda: {"soft_cap": 1.5},
    "wide_soft_cap": lambda: {"soft_cap": 5000.0},
    "alibi": lambda: {"alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0.0])},
    "alibi_both_ways": lambda: {"alibi_slopes": torch.rand(4) / 8, "causal": False},
    "sinks": lambda: {"sinks": torch.tensor([-math.inf, 0.0, 4.0, 200.0]).bfloat16()},
    "sharp": lambda: {"scale": 2.0},
    "negative_scale": lambda: {"scale": -0.2},
    "zero_scale": lambda: {"scale": 0.0},
}


@each_float
@each_layout
@each_cache
def test_mixed_batch(cpu, dtype, layout, cache_dtype):
    Batch(cpu, MIXED, dtype=dtype, cache_dtype=cache_dtype, layout=layout).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(cpu, dtype, feature):
    Batch(cpu, MIXED, dtype=dtype, page_size=32).check(**FEATURES[feature]())


@each_layout
@pytest.mark.parametrize(
    "sizes", [(1, 1), (33, 7), (72, 72), (80, 80), (112, 112), (192, 128), (512, 512), (576, 512)]
)
def test_head_sizes(cpu, layout, sizes):
    Batch(cpu, [(1, 300), (40, 45)], heads=(2, 1), sizes=sizes, layout=layout).check()


@pytest.mark.parametrize("heads", [(1, 1), (9, 3), (10, 2), (7, 1), (32, 2), (128, 1), (300, 1)])
def test_group_sizes(cpu, heads):
    Batch(cpu, [(1, 600), (19, 40)], heads=heads, sizes=(32, 32)).check()


@each_layout
@each_cache
def test_page_sizes(cpu, layout, cache_dtype):
    for page_size in (1, 4, 7, 16, 48, 96, 128, 320):
        lengths = [(1, 13), (1, 530), (35, 290)]
        Batch(cpu, lengths, page_size=page_size, cache_dtype=cache_dtype, layout=layout).check()


@given(
    seed=seeds,
    lengths=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 700)), max_size=3),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 8),
    sizes=st.tuples(*[st.integers(1, 50) | st.sampled_from([16, 32, 48])] * 2),
    page_size=st.integers(1, 40) | st.sampled_from([16, 32, 48, 64]),
    dtype=st.sampled_from(FLOATS) | st.just(torch.bfloat16),
    cache_dtype=st.none() | st.sampled_from(FLOATS + FP8S),
    layout=st.sampled_from(LAYOUTS),
    options=st.fixed_dictionaries(
        {}, optional={"causal": st.booleans(), "window": st.integers(1, 600)}
    ),
)
def test_any_batch(
    cpu, seed, lengths, kv_heads, group, sizes, page_size, dtype, cache_dtype, layout, options
):
    torch.manual_seed(seed)
    heads = (kv_heads * group, kv_heads)
    Batch(cpu, lengths, heads, sizes, page_size, dtype, cache_dtype, layout).check(**options)


@each_layout
@pytest.mark.parametrize("queries", [1, 40])
def test_nothing_behind_the_window_is_used(cpu, layout, queries):
    batch = Batch(cpu, [(queries, 400)], layout=layout)
    hidden = 400 - queries - 76
    stale = [each[0].clone() for each in (batch.keys, batch.values)]
    for tensor in stale:
        tensor[:hidden] = torch.nan
    batch.store(0, *stale)
    batch.page_table[0, : hidden // 16] = JUNK_PAGE
    batch.check(window=77)


@pytest.mark.parametrize("keys", [516, 1028, 1540])
def test_splits_in_which_a_query_sees_no_key(cpu, keys):
    # Keys are split at multiples of 512, so the queries and their windows lie across a split.
    batch = Batch(cpu, [(8, keys), (8, 0), (8, 3)])
    for window in (1, 2, 514):
        batch.check(window=window)
        at_thread_counts(lambda window=window: batch.attend(window=window), counts=(1, 32))
    assert (batch.attend(sinks=torch.full((4,), -math.inf))[8:21] == 0).all()


def test_a_nan_key_that_is_seen_is_not_hidden(cpu):
    batch = Batch(cpu, [(1, 1200), (1, 1)])
    for request in range(2):
        batch.keys[request][0, 0, 5] = torch.nan
        batch.store(request)
    assert batch.attend().isnan().all(2).tolist() == [[True, True, False, False]] * 2


def test_one_key_that_matters_among_128k_in_fp8(cpu):
    batch = Batch(cpu, [(1, 2**17)], (1, 1), (16, 16), 128, cache_dtype=torch.float8_e4m3fn)
    batch.keys[0][77777] = 6 * batch.query[0]
    batch.store(0)
    batch.check()
    torch.testing.assert_close(batch.attend()[0], batch.values[0][77777], rtol=0.1, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("cache_dtype", FP8S, ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("heads", [1, 40])
def test_every_fp8_code_decodes_exactly(cpu, dtype, cache_dtype, heads):
    codes = torch.arange(256, dtype=torch.uint8).view(cache_dtype).view(1, 1, 1, 256)
    out, one = torch.empty(1, heads, 256), torch.tensor([1])
    query, keys = torch.zeros(1, heads, 4, dtype=dtype), torch.zeros(1, 1, 1, 4).to(cache_dtype)
    ops.paged_attention(out, query, keys, codes, one[None] - 1, torch.tensor([0, 1]), one)
    torch.testing.assert_close(out[0, -1], codes.float().flatten(), rtol=0, atol=0, equal_nan=True)


@each_cache
def test_same_bits_at_any_thread_count_and_in_any_batch(cpu, cache_dtype):
    batch = Batch(cpu, [(1, 2100), (300, 500), (20, 3000), (1, 40)], cache_dtype=cache_dtype)
    options = {"out_dtype": torch.float32, "window": 1900}
    together = at_thread_counts(lambda: batch.attend(**options))
    starts, table, counts = batch.query_starts, batch.page_table, batch.key_counts
    for request in range(4):
        batch.query_starts = starts[request : request + 2]
        batch.page_table, batch.key_counts = table[request:], counts[request : request + 1]
        begin, end = batch.query_starts.tolist()
        alone = batch.attend(**options)
        assert_same_bits(alone[begin:end], together[begin:end])
        assert is_poison(alone[:begin])
        assert is_poison(alone[end:])


def test_requests_may_share_pages(cpu):
    batch = Batch(cpu, [(1, 100), (5, 100)])
    batch.page_table[1], batch.keys[1], batch.values[1] = (
        each[0] for each in (batch.page_table, batch.keys, batch.values)
    )
    batch.check()


@pytest.mark.parametrize("layout", ["packed", "hnd"])
def test_the_far_end_of_a_cache_past_2_to_the_31(cpu, layout):
    batch = Batch(cpu, [(3, 40)], layout=layout)
    pages = 2**20 + 16
    both = untouched_memory((pages, 2, 2 * 16, 64), torch.bfloat16)
    batch.caches = both.chunk(2, 2)
    batch.page_table[0, :3] += pages - 3
    batch.store(0)
    batch.check()


def test_agrees_with_pytorch(cpu):
    batch = Batch(cpu, [(90, 90)], dtype=torch.float32)
    inputs = (each.transpose(0, 1) for each in (batch.query, batch.keys[0], batch.values[0]))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *inputs, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(batch.attend(), expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_counts": [20, 49]}, "`key_counts` must be 0 to 48, .* got 49 for request 1"),
        ({"key_counts": [-1, 5]}, "`key_counts` must be 0 to 48, .* got -1 for request 0"),
        (
            {"key_counts": [20, 17]},
            r"`page_table` must name one of the 3 pages, got .* at \[1, 1\]",
        ),
        ({"page_table": [[0, -1], [1, 2]]}, r"one of the 3 pages, got -1 at \[0, 1\]"),
        ({"page_table": [[0, 1]]}, "`page_table` must have a row for each request, got 1"),
        ({"query_starts": [0, 3, 2]}, "`query_starts` must ascend within 0 to 3, got 2 at index 2"),
        ({"query_starts": [0, 1, 4]}, "`query_starts` must ascend within 0 to 3, got 4 at index 2"),
        ({"query_starts": [0, 3]}, r"`query_starts` must have shape \[3\], got \[2\]"),
        ({"query": torch.zeros(3, 3, 64)}, "`query` must have a multiple of the cache's 2 heads"),
        ({"query": torch.zeros(3, 4, 32)}, r"`query` must have shape \[any, any, 64\]"),
        ({"sinks": [0.0]}, r"`sinks` must have shape \[4\], got \[1\]"),
        ({"window": -1}, "`window` must be 0 or more, got -1"),
        ({"soft_cap": -1.0}, "`soft_cap` must be 0, or positive and finite, got -1"),
        ({"scale": math.inf}, "`scale` must be finite, got inf"),
        ({"key_scale": 2.0}, "`key_scale` must be 1 unless the cache is fp8, got 2"),
    ],
)
def test_bad_arguments(change, message):
    batch = Batch(Memory("cpu"), [(1, 20), (2, 5)])
    out = torch.zeros(3, 4, 64)
    names = ("query", "page_table", "query_starts", "key_counts")
    arguments = {name: getattr(batch, name) for name in names}
    arguments |= {k: torch.tensor(v) if isinstance(v, list) else v for k, v in change.items()}
    with refused(message, out):
        ops.paged_attention(
            out, key_cache=batch.caches[0], value_cache=batch.caches[1], **arguments
        )
