import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import (
    FLOATS,
    FP8S,
    Memory,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_float,
    is_poison,
    refused,
    seeds,
    untouched_memory,
)
from paged import JUNK_PAGE, LAYOUTS, Batch, assert_nvfp4, assert_stored, each_kernel
from tilewright import ops

E4M3 = torch.float8_e4m3fn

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
    "window_behind_only": lambda: {"window": 50, "causal": False, "window_behind_only": True},
    "soft_cap": lambda: {"soft_cap": 1.5},
    "wide_soft_cap": lambda: {"soft_cap": 5000.0},
    "alibi": lambda: {"alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0.0])},
    "alibi_both_ways": lambda: {"alibi_slopes": torch.rand(4) / 8, "causal": False},
    "sinks": lambda: {"sinks": torch.tensor([-math.inf, 0.0, 4.0, 200.0]).bfloat16()},
    "sharp": lambda: {"scale": 2.0},
    "negative_scale": lambda: {"scale": -0.2},
    "zero_scale": lambda: {"scale": 0.0},
}


@each_kernel
@each_float
@each_layout
@each_cache
def test_mixed_batch(anywhere, dtype, layout, cache_dtype):
    Batch(anywhere, MIXED, dtype=dtype, cache_dtype=cache_dtype, layout=layout).check()


@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, E4M3], ids=str)
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(anywhere, dtype, feature):
    Batch(anywhere, MIXED, dtype=dtype, page_size=32).check(**FEATURES[feature]())


@each_kernel
@each_layout
@pytest.mark.parametrize(
    "sizes", [(1, 1), (33, 7), (72, 72), (80, 80), (112, 112), (192, 128), (512, 512), (576, 512)]
)
def test_head_sizes(anywhere, layout, sizes):
    Batch(anywhere, [(1, 300), (40, 45)], heads=(2, 1), sizes=sizes, layout=layout).check()


@each_kernel
@pytest.mark.parametrize("heads", [(1, 1), (9, 3), (10, 2), (7, 1), (32, 2), (128, 1), (300, 1)])
def test_group_sizes(anywhere, heads):
    Batch(anywhere, [(1, 600), (19, 40)], heads=heads, sizes=(32, 32)).check()


@each_kernel
@each_layout
@each_cache
def test_page_sizes(anywhere, layout, cache_dtype):
    for page_size in (1, 4, 7, 16, 48, 96, 128, 320):
        lengths = [(1, 13), (1, 530), (35, 290)]
        Batch(
            anywhere, lengths, page_size=page_size, cache_dtype=cache_dtype, layout=layout
        ).check()


@each_kernel
@given(
    seed=seeds,
    lengths=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 700)), max_size=3),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 8),
    sizes=st.tuples(*[st.integers(1, 50) | st.sampled_from([16, 32, 48])] * 2),
    page_size=st.integers(1, 40) | st.sampled_from([16, 32, 48, 64]),
    dtype=st.sampled_from(FLOATS + FP8S) | st.just(torch.bfloat16),
    cache_dtype=st.none() | st.sampled_from(FLOATS + FP8S),
    layout=st.sampled_from(LAYOUTS),
    options=st.fixed_dictionaries(
        {}, optional={"causal": st.booleans(), "window": st.integers(1, 600)}
    ),
)
def test_any_batch(
    anywhere, seed, lengths, kv_heads, group, sizes, page_size, dtype, cache_dtype, layout, options
):
    torch.manual_seed(seed)
    heads = (kv_heads * group, kv_heads)
    Batch(anywhere, lengths, heads, sizes, page_size, dtype, cache_dtype, layout).check(**options)


@each_kernel
@each_layout
@pytest.mark.parametrize("queries", [1, 40])
def test_nothing_behind_the_window_is_used(anywhere, layout, queries):
    batch = Batch(anywhere, [(queries, 400)], layout=layout)
    hidden = 400 - queries - 76
    stale = [each[0].clone() for each in (batch.keys, batch.values)]
    for tensor in stale:
        tensor[:hidden] = torch.nan
    batch.store(0, *stale)
    batch.page_table[0, : hidden // 16] = JUNK_PAGE
    batch.check(window=77)


@each_kernel
@pytest.mark.parametrize("keys", [516, 1028, 1540])
def test_splits_in_which_a_query_sees_no_key(anywhere, keys):
    # Keys are split at multiples of 512, so the queries and their windows lie across a split.
    batch = Batch(anywhere, [(8, keys), (8, 0), (8, 3)])
    for window in (1, 2, 514):
        batch.check(window=window)
        at_thread_counts(lambda window=window: batch.attend(window=window), counts=(1, 32))
    assert (batch.attend(sinks=torch.full((4,), -math.inf))[8:21] == 0).all()


@each_kernel
def test_a_nan_key_that_is_seen_is_not_hidden(anywhere):
    batch = Batch(anywhere, [(1, 1200), (1, 1)])
    for request in range(2):
        batch.keys[request][0, 0, 5] = torch.nan
        batch.store(request)
    assert batch.attend().isnan().all(2).tolist() == [[True, True, False, False]] * 2


@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_one_key_that_matters_among_128k_in_fp8(anywhere, dtype):
    batch = Batch(anywhere, [(1, 2**17)], (1, 1), (16, 16), 128, dtype, E4M3)
    batch.keys[0][77777] = 6 * batch.query[0].float()
    batch.store(0)
    batch.check()
    torch.testing.assert_close(batch.attend()[0], batch.values[0][77777], rtol=0.1, atol=0.05)


@each_kernel
def test_128k_faint_keys_after_a_strong_one_all_count_in_fp8(anywhere):
    batch = Batch(anywhere, [(1, 2**17)], (1, 1), (16, 16), 128, E4M3)
    batch.query.copy_(torch.ones(16))
    batch.keys[0].zero_()[0] = 3.25  # It weighs as much as 440,000 others.
    batch.values[0].fill_(1)[0] = -1
    batch.store(0)
    assert_rounded(batch.attend(torch.float32), batch.expected()[0], slack=0.01)


@each_kernel
def test_fp8_queries_that_equal_their_keys(anywhere):
    """Tensor cores cut each product to 14 bits of the sum so far, and here no two cuts cancel."""
    batch = Batch(anywhere, [(200, 200)], (1, 1), (128, 128), 16, E4M3)
    batch.query.copy_(batch.keys[0])
    total = batch.new_output(torch.float32)
    batch.attend(log_sum_exp=total)
    exact = batch.expected()[2]
    share = 128 * 2**-15 if anywhere.back_end == "cuda_prefill" else 2**-14
    assert_rounded(total[:200], exact, slack=share * exact)


@each_kernel
@pytest.mark.parametrize("dtype", FP8S, ids=str)
@pytest.mark.parametrize("cache_dtype", FLOATS + FP8S, ids=str)
def test_fp8_queries(anywhere, dtype, cache_dtype):
    for sizes in [(128, 128), (80, 48), (256, 256)]:
        lengths = [(1, 700), (70, 70), (40, 1300)]
        Batch(anywhere, lengths, sizes=sizes, dtype=dtype, cache_dtype=cache_dtype).check()


@each_kernel
@pytest.mark.parametrize("out_dtype", FLOATS + FP8S, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_scaled_outputs_of_every_dtype(anywhere, dtype, out_dtype):
    batch = Batch(anywhere, MIXED, dtype=dtype)
    factors = {"scale_factor": torch.tensor(0.5), "out_scale_factor": torch.tensor([[-4.0]]).half()}
    exact, error, *_ = batch.expected(scale=0.1)
    out = batch.attend(out_dtype, scale=0.2, out_scale=75.0, **factors)
    assert_stored(out, -300 * exact, 300 * error)


@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
@pytest.mark.parametrize(("heads", "size"), [((4, 2), 128), ((5, 1), 48), ((2, 2), 256)])
@pytest.mark.parametrize("global_scale", [0.1, 700.0, 1e4])
def test_nvfp4_output(anywhere, dtype, heads, size, global_scale):
    batch = Batch(anywhere, MIXED, heads, (size, size), dtype=dtype)
    blocks, rows = heads[0] * size // 16, range(37, 37 + len(batch.query))
    shape = ((len(batch.padded_query) + 164) // 128 * 128, (blocks + 3) // 4 * 4)
    scales, out = anywhere.poisoned(shape, E4M3), batch.new_output(torch.uint8, size // 2)
    data = batch.attend(out=out, block_scales=scales, global_scale=global_scale, first_scale_row=37)
    assert_nvfp4(data, scales, 37, global_scale, *batch.expected()[:2])
    scales.view(torch.uint8).flatten()[references.nvfp4_scale_offsets(rows, blocks)] = 0xFF
    assert is_poison(scales)


def test_nvfp4_ties_go_to_the_even_code_and_nan_reaches_the_scale(anywhere):
    halves = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    values = torch.tensor(halves + [-each for each in halves] + [math.nan] * 16).view(1, 1, 1, 32)
    out, scales = anywhere.poisoned((1, 1, 16), torch.uint8), anywhere.poisoned((128, 4), E4M3)
    keys, one = torch.zeros(1, 1, 1, 8), torch.tensor([1])
    ops.paged_attention(out, keys[0], keys, values, one[None] - 1, None, one, block_scales=scales)
    nearest = [0, 1, 1, 2, 2, 4, 4, 6]
    assert references.nvfp4_codes(out)[0, 0, :16].tolist() == nearest + [-x for x in nearest]
    assert scales[0, 0].float() == 1
    assert scales[0, 1].view(torch.uint8) == 0x7F


@each_kernel
@pytest.mark.parametrize("page_size", [1, 16])
def test_pages_in_one_list(anywhere, page_size):
    batch = Batch(anywhere, MIXED, page_size=page_size)
    batch.list_pages()
    batch.check(window=200)


@pytest.mark.parametrize("queries", [1, 3, 600])
def test_equal_shares_of_the_queries_and_logarithms_in_base_2(anywhere, queries):
    batch = Batch(anywhere, [(queries, 700), (queries, 601)])
    batch.query_starts, total = None, batch.new_output(torch.float32)
    exact, error, expected_total, _ = batch.expected()
    assert_stored(batch.attend(log_sum_exp=total, base2_log=True), exact, error)
    assert_rounded(total, expected_total / math.log(2), slack=3e-4)


@each_kernel
def test_many_requests(anywhere):
    lengths = [(1 if i % 23 else 50, 1 + i * 37 % 200) for i in range(300)]
    Batch(anywhere, lengths, sizes=(32, 32)).check()


def test_queries_that_are_not_aligned(anywhere):
    Batch(anywhere, MIXED, aligned=False).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("cache_dtype", FP8S, ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("heads", [1, 40])
def test_every_fp8_code_decodes_exactly(anywhere, dtype, cache_dtype, heads):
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


@each_kernel
def test_requests_may_share_pages(anywhere):
    batch = Batch(anywhere, [(1, 100), (5, 100)])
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


@each_kernel
def test_agrees_with_pytorch(anywhere):
    batch = Batch(anywhere, [(90, 90)], dtype=torch.float32)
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
        ({"query_starts": None}, "`query` must have the same number of tokens for each of 2 .*3"),
        ({"page_starts": [0, 1, 2]}, r"`page_table` must have shape \[any\], got \[2, 3\]"),
        (
            {"page_table": [0, 1, 2], "page_starts": [0, 2, 4]},
            "`page_starts` must ascend within 0 to 3, got 4",
        ),
        (
            {"page_table": [0, 1, 2], "page_starts": [0, 2, 3]},
            "`key_counts` must be 0 to 16, the page size, got 20",
        ),
        ({"scale_factor": [1.0, 2.0]}, "`scale_factor` must have one element, got 2"),
        ({"out_scale": math.nan}, "`out_scale` must be finite, got nan"),
        ({"global_scale": 2.0}, "`block_scales` must be given with `global_scale`"),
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


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((128, 12), {}, r"`block_scales` must have shape \[any, 16\], got \[128, 12\]"),
        ((100, 16), {}, "`block_scales` must have a multiple of 128 rows, got 100"),
        ((128, 16), {"first_scale_row": 126}, "leave room for 3 tokens in the 128 rows .* got 126"),
        ((128, 16), {"first_scale_row": -1}, "`first_scale_row` must leave room"),
        ((128, 16), {"global_scale": 0.0}, "`global_scale` must be positive and finite, got 0"),
    ],
)
def test_bad_nvfp4_arguments(shape, options, message):
    batch = Batch(Memory("cpu"), [(3, 20)])
    out, scales = batch.new_output(torch.uint8, 32), torch.zeros(shape, dtype=E4M3)
    with refused(message, out, scales):
        batch.attend(out=out, block_scales=scales, **options)
