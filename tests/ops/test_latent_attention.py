"""MLA: `paged_attention` over one cache head whose values are the first channels of its keys."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import FLOATS, FP8S, at_thread_counts, each_device, each_float, seeds
from paged import Batch

UNEVEN = [(1, 1), (1, 1100), (1, 0), (1, 65), (1, 3)]


def latent(memory, lengths, heads, sizes=(576, 512), page_size=64, **options):
    return Batch(
        memory, lengths, (heads, 1), sizes, page_size, layout="hnd", **options
    ).make_latent()


@pytest.mark.parametrize(("heads", "page_size"), [(1, 16), (16, 64), (20, 1), (128, 16)])
def test_decode(anywhere, heads, page_size):
    latent(anywhere, UNEVEN, heads, page_size=page_size).check(scale=0.07)


@pytest.mark.parametrize(("heads", "page_size"), [(1, 64), (16, 1), (20, 16), (128, 64)])
def test_extend(anywhere, heads, page_size):
    lengths = [(2, 300), (0, 9), (1, 40), (1 + 128 // heads, 70), (3, 2)]
    latent(anywhere, lengths, heads, page_size=page_size).check()


@each_device
@each_float
@pytest.mark.parametrize("sizes", [(576, 512), (512, 512), (320, 256), (288, 256), (41, 33)])
def test_widths_and_dtypes(anywhere, dtype, sizes):
    latent(anywhere, [(1, 300), (3, 45)], 16, sizes, 48, dtype=dtype).check()


@each_device
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": 37},
        {"soft_cap": 1.5, "alibi_slopes": torch.arange(16) / 64},
        {"sinks": torch.arange(16.0) - 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_features(anywhere, options):
    latent(anywhere, [(1, 600), (5, 90)], 16).check(**options)


def test_an_fp8_cache(anywhere):
    latent(anywhere, [(1, 300), (3, 45)], 16, cache_dtype=FP8S[0]).check()


@each_device
def test_more_requests_than_a_gpu_has_multiprocessors(anywhere):
    latent(anywhere, [(1, 1 + 37 * i % 11) for i in range(150)] + [(1, 2500)], 16).check()


@settings(max_examples=15)
@given(
    seed=seeds,
    lengths=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 600)), max_size=3),
    heads=st.integers(1, 70),
    sizes=st.sampled_from([(576, 512), (96, 64), (50, 17), (8, 8)]),
    page_size=st.integers(1, 40) | st.just(64),
    dtype=st.sampled_from(FLOATS),
)
def test_any_batch(anywhere, seed, lengths, heads, sizes, page_size, dtype):
    torch.manual_seed(seed)
    latent(anywhere, lengths, heads, sizes, page_size, dtype=dtype).check()


@pytest.mark.parametrize("heads", [16, 128])
def test_threads_do_not_change_a_bit(cpu, heads):
    at_thread_counts(latent(cpu, [(1, 4200), (2, 70)], heads, (96, 64)).attend)
