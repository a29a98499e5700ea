"""What vLLM's classic paged attention adds: its caches, block patterns and head mappings."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import FLOATS, FP8S, at_thread_counts, each_device, each_float, refused, seeds
from paged import Batch

DECODE = [(1, 1), (1, 13), (1, 700), (1, 0), (1, 256)]
MIXED = [(1, 600), (40, 290), (3, 2)]


def classic(memory, lengths, **options):
    return Batch(memory, lengths, layout="hnd", **options).make_classic()


@each_float
@pytest.mark.parametrize("cache_dtype", [None, FP8S[0]], ids=["same", "e4m3"])
def test_classic_caches(anywhere, dtype, cache_dtype):
    classic(anywhere, DECODE, sizes=(128, 128), dtype=dtype, cache_dtype=cache_dtype).check()


@each_device
@pytest.mark.parametrize("page_size", [8, 16, 32])
@pytest.mark.parametrize("size", [64, 80, 120, 256])
def test_classic_sizes(anywhere, page_size, size):
    batch = classic(anywhere, [(1, 13), (1, 300)], sizes=(size, size), page_size=page_size)
    batch.check(alibi_slopes=torch.rand(4) / 8)


@settings(max_examples=20)
@given(
    seed=seeds,
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 600)), max_size=3),
    group=st.integers(1, 8),
    sizes=st.tuples(st.sampled_from([16, 48, 64]), st.integers(1, 50) | st.just(64)),
    page_size=st.integers(1, 40) | st.sampled_from([8, 16, 32, 64]),
    dtype=st.sampled_from(FLOATS),
    cache_dtype=st.none() | st.sampled_from(FP8S),
    window=st.just(0) | st.integers(1, 300),
)
def test_any_classic_batch(
    anywhere, seed, lengths, group, window, sizes, page_size, dtype, cache_dtype
):
    torch.manual_seed(seed)
    options = {"sizes": sizes, "page_size": page_size, "dtype": dtype, "cache_dtype": cache_dtype}
    classic(anywhere, lengths, heads=(2 * group, 2), **options).check(window=window)


PATTERNS = {
    "by_head": {"local_blocks": 2, "vertical_stride": 3, "first_phase": 1, "head_phase": 1},
    "by_cache_head": {"local_blocks": 1, "vertical_stride": 4, "kv_head_phase": 3},
    "no_local_blocks": {"vertical_stride": 8, "first_phase": 5, "head_phase": 2},
    "only_local_blocks": {"local_blocks": 3, "vertical_stride": 2**30, "first_phase": 1},
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_block_patterns(anywhere, pattern):
    classic(anywhere, DECODE).check(pattern_block=64, **PATTERNS[pattern])
    Batch(anywhere, MIXED).check(pattern_block=16, **PATTERNS[pattern])


@each_device
@pytest.mark.parametrize("block", [1, 7, 300])
def test_blocks_need_not_match_pages(anywhere, block):
    batch = Batch(anywhere, MIXED, layout="nhd")
    batch.check(pattern_block=block, causal=False, window=200, **PATTERNS["by_head"])


def test_threads_do_not_change_a_pattern_s_result(cpu):
    batch = Batch(cpu, [(1, 2100), (70, 400)])
    at_thread_counts(lambda: batch.attend(pattern_block=16, **PATTERNS["by_cache_head"]))


@each_device
@pytest.mark.parametrize("mapping", [[0, 0, 1, 1], [1, 0, 1, 1], [1, 1, 0]], ids=str)
def test_head_mappings(anywhere, mapping):
    options = {"head_mapping": torch.tensor(mapping, dtype=torch.int32)}
    classic(anywhere, DECODE, heads=(len(mapping), 2)).check(**options)
    batch = Batch(anywhere, MIXED, heads=(len(mapping), 2))
    batch.check(pattern_block=16, **PATTERNS["by_cache_head"], **options)


@each_device
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern_block": -1}, "`pattern_block` must be 0 to"),
        ({"pattern_block": 16, "vertical_stride": 0}, "`vertical_stride` must be 1 to"),
        ({"local_blocks": 2}, "`local_blocks` must come with a `pattern_block`"),
        ({"head_mapping": torch.tensor([0, 1])}, "`head_mapping` must have shape"),
        ({"head_mapping": torch.tensor([0, 1, 2, 0])}, "`head_mapping` must"),
    ],
)
def test_bad_options(anywhere, options, message):
    with refused(message):
        classic(anywhere, [(1, 20)]).attend(**options)


@each_device
def test_classic_keys_need_classic_values(anywhere):
    batch = classic(anywhere, [(1, 20)])
    batch.caches[1] = batch.caches[1].transpose(2, 3)
    with refused("`value_cache` must have shape"):
        batch.attend()
