"""The fused shrink and expand of several LoRA adapters, against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calls import called, example
from harness import FLOATS, assert_same_bits, at_thread_counts, each_device, refused, seeds
from routes import random_ids
from stacks import assert_lora_added, matrix_of_each_row, row_groupings
from tilewright import ops

HALVES = [torch.bfloat16, torch.float16]


def check(memory, x, rows, channels, rank, groups, out_dtype=None, adapters=4, scale=1.0, margin=0):
    depth = x.shape[-1]
    shrink = memory.sliced((adapters, rank, depth), x.dtype, margin).div_(math.sqrt(depth))
    expand = memory.sliced((adapters, channels, rank), x.dtype, margin)
    wide = memory.random((rows, channels + 8 + margin), out_dtype or x.dtype)
    before = wide.clone()
    ops.add_lora(wide[:, 8 + margin :], x, shrink, expand, **groups, scale=scale)
    (others, out), (old_others, old) = (
        each.split([8 + margin, channels], 1) for each in (wide, before)
    )
    assert_lora_added(out, old, x, shrink, expand, matrix_of_each_row(rows, **groups), scale)
    assert_same_bits(others, old_others)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rank", [1, 8, 16, 24, 256])
def test_any_rank_and_rows_without_an_adapter(anywhere, dtype, rank):
    for rows, depth, channels in [(1, 1024, 512), (9, 520, 72), (200, 256, 136)]:
        ids = random_ids(rows, 1, 4)[:, 0] if rows > 1 else torch.tensor([2])
        x = anywhere.random((rows, depth), dtype).masked_fill_(ids[:, None] < 0, math.nan)
        check(anywhere, x, rows, channels, rank, {"ids": ids}, scale=0.5)


@each_device
@pytest.mark.parametrize("rows", [5, 170])
def test_every_way_to_group_rows(anywhere, rows):
    for groups in row_groupings(4, rows):
        check(anywhere, anywhere.random((rows, 192), torch.bfloat16), rows, 96, 16, groups)


@each_device
def test_the_routes_of_a_token_share_its_row(anywhere):
    check(anywhere, torch.randn(20, 64).half(), 60, 40, 8, {"ids": random_ids(20, 3, 4)})


@each_device
def test_more_adapters_than_rows(anywhere):
    groups = {"ids": random_ids(70, 1, 1500)}
    check(anywhere, torch.randn(70, 32).bfloat16(), 70, 16, 4, groups, adapters=1500)


def test_the_inner_product_is_scaled_before_it_is_rounded(anywhere):
    x, shrink = torch.full((2, 64), 64.0).half(), torch.full((1, 1, 64), 64.0).half()
    out = anywhere.put(torch.ones(2, 8))
    ops.add_lora(out, x, shrink, torch.ones(1, 8, 1).half(), torch.tensor([0, 0]), scale=2**-10)
    assert (out == 257).all()


@given(seed=seeds, data=st.data())
def test_any_lora(anywhere, seed, data):
    torch.manual_seed(seed)
    rows, depth, channels, rank = (data.draw(st.integers(1, most)) for most in (80, 300, 150, 70))
    dtype, margin = data.draw(st.sampled_from(HALVES if anywhere.on_gpu else FLOATS)), seed % 2 * 3
    x, groups = anywhere.sliced((rows, depth), dtype, margin), data.draw(st.sampled_from(range(6)))
    options = {"out_dtype": data.draw(st.sampled_from(FLOATS)), "scale": -1.5, "margin": margin}
    check(anywhere, x, rows, channels, rank, row_groupings(4, rows)[groups], **options)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("rows", [2, 300])
def test_the_same_bits_at_any_thread_count(rows):
    at_thread_counts(lambda: called("add_lora", example("add_lora", rows))["out"], (1, 2, 7))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": torch.tensor([0, 3])}, ValueError, "`ids` must be below 3, got 3 at index 1"),
        ({"ids": None}, ValueError, "`ids` must be given"),
        ({"expand": torch.ones(3, 8, 5)}, ValueError, r"`expand` must have shape \[3, 8, 4\]"),
        ({"expand": torch.ones(2, 8, 4)}, ValueError, r"`expand` must have shape \[3, 8, 4\]"),
        ({"shrink": torch.ones(3, 4, 15)}, ValueError, "`shrink` must have shape"),
        ({"shrink": torch.ones(3, 4, 16).half()}, TypeError, "`shrink` must be float32"),
    ],
)
def test_bad_arguments(change, error, message):
    given = {"out": torch.zeros(2, 8), "x": torch.ones(2, 16), "ids": torch.tensor([0, 1])}
    given |= {"shrink": torch.ones(3, 4, 16), "expand": torch.ones(3, 8, 4)}
    with refused(f"^add_lora: {message}", given["out"], error=error):
        ops.add_lora(**given | change)
