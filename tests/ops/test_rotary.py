import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import FLOATS, assert_rounded, assert_same_bits, each_float, refused, seeds
from tilewright import ops

POSITIONS = 50


def table(memory, rotated, dtype):
    angles = torch.rand(POSITIONS, rotated // 2) * 7
    return memory.put(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))


def check(memory, leading, heads, head_size, cos_sin, dtype, flat=False, offsets=False, **options):
    """Rotates the q and k of one fused projection, and checks that its v stays."""
    fused = memory.random((*leading, sum(heads), head_size), dtype)
    before = fused.clone()
    query, key, value = fused.split(heads, -2)
    positions = memory.put(torch.randint(POSITIONS // 2, leading))
    shift = torch.randint(POSITIONS // 2, leading, dtype=torch.int32) if offsets else None
    given = (query.flatten(-2), key.flatten(-2)) if flat else (query, key)

    ops.rotary(
        *given,
        positions,
        cos_sin,
        head_size=head_size if flat else 0,
        position_offsets=shift,
        **options,
    )

    rotated = heads[0] + heads[1]
    rows = positions + shift if offsets else positions
    expected = references.rotary(before[..., :rotated, :], rows, cos_sin, **options)
    assert_rounded(fused[..., :rotated, :], expected, slack=5e-7)
    assert_same_bits(value, before[..., rotated:, :])


@each_float
@pytest.mark.parametrize("interleaved", [False, True], ids=["neox", "gptj"])
def test_both_styles_around_each_vector_width(anywhere, dtype, interleaved):
    for size in (2, 14, 16, 18, 32, 62, 64, 66, 80, 128, 130, 256):
        check(
            anywhere,
            (5,),
            (3, 2, 0),
            size,
            table(anywhere, size, dtype),
            dtype,
            interleaved=interleaved,
        )


@given(
    seed=seeds,
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    leading=st.lists(st.integers(0, 4), min_size=1, max_size=2),
    heads=st.tuples(st.integers(1, 5), st.integers(0, 3), st.integers(0, 2)),
    channels=st.tuples(st.integers(0, 9), st.integers(1, 70), st.integers(0, 9)),
    flags=st.fixed_dictionaries(
        {name: st.booleans() for name in ("flat", "offsets", "interleaved", "inverse")}
    ),
)
def test_partial_offset_inverse_and_batched(
    anywhere, seed, dtypes, leading, heads, channels, flags
):
    torch.manual_seed(seed)
    before, pairs, after = channels
    cos_sin = table(anywhere, 2 * pairs, dtypes[1])
    size = before + 2 * pairs + after
    check(anywhere, leading, heads, size, cos_sin, dtypes[0], channel_offset=before, **flags)


def test_enough_tokens_for_threads(anywhere):
    check(anywhere, (300,), (8, 2, 2), 128, table(anywhere, 128, torch.float32), torch.bfloat16)


def test_inverse_undoes_a_rotation_of_heads_that_lie_apart(anywhere):
    query = torch.randn(4, 9, 32).transpose(0, 1)
    before, positions, cos_sin = query.clone(), torch.arange(9), table(anywhere, 32, torch.float32)
    ops.rotary(query, None, positions, cos_sin)
    assert_rounded(query, references.rotary(before, positions, cos_sin), slack=5e-7)
    ops.rotary(query, None, positions, cos_sin, inverse=True)
    torch.testing.assert_close(query, before)


def test_bad_arguments():
    query, cos_sin, positions = torch.randn(2, 3, 8), torch.randn(10, 8), torch.tensor([0, 9])
    for position in (10, -1):
        with refused(f"within the 10 rows of `cos_sin`, got {position} for token 1", query):
            ops.rotary(query, None, torch.tensor([0, position]), cos_sin)
    with refused("within the 10 rows of `cos_sin`, got 10 for token 1", query):
        ops.rotary(query, None, positions, cos_sin, position_offsets=torch.tensor([1, 1]))
    with refused("`head_size` must be positive unless", query):
        ops.rotary(query.flatten(1), None, positions, cos_sin)
    with refused(r"`key` must have the shape of `positions`, \[2\], followed by heads of 8", query):
        ops.rotary(query, torch.randn(2, 12), positions, cos_sin)
    with refused("`cos_sin` must have an even width of at most the head size, 8, got 10", query):
        ops.rotary(query, None, positions, torch.randn(10, 10))
    with refused("`channel_offset` must keep the rotated channels inside the head", query):
        ops.rotary(query, None, positions, cos_sin, channel_offset=2)
    with refused("`query` must not overlap `key`", query):
        ops.rotary(query, query[:, 1:], positions, cos_sin)
