import math

import pytest
import torch
import torch.nn.functional as functional
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import FLOATS, assert_rounded, at_thread_counts, each_float, refused, seeds
from tilewright import ops

PLAIN = ["identity", "silu", "gelu", "gelu_tanh", "gelu_quick"]
FORMS = [(activation, gate) for activation in PLAIN for gate in ("none", "halves", "interleaved")]
FORMS += [("swiglu_oai", "halves"), ("swiglu_oai", "interleaved")]


def check(memory, x, activation, gate, **options):
    expected = references.activate(x, activation, gate, **options)
    out = memory.poisoned(expected.shape, x.dtype)
    ops.activate(out, x, activation, gate, **options)
    # Far in the negative tail the error is small against the input, not against the result.
    roundings = 32 if x.dtype is torch.float32 else 1.5
    assert_rounded(out, expected, slack=1e-6, roundings=roundings)


@each_float
@pytest.mark.parametrize(("activation", "gate"), FORMS)
def test_every_form_around_each_vector_width(anywhere, dtype, activation, gate):
    for width in (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 100, 8193):
        x = anywhere.random((3, width if gate == "none" else 2 * width), dtype, scale=3)
        check(anywhere, x, activation, gate)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", PLAIN)
def test_every_finite_16_bit_input(anywhere, dtype, activation):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(anywhere, anywhere.put(x[x.isfinite()]), activation, "none")


@each_float
@pytest.mark.parametrize("activation", PLAIN)
def test_nan_and_infinity_pass_through(anywhere, dtype, activation):
    x = torch.tensor([math.nan, math.inf, 0.0], dtype=dtype)
    x[:1].view(torch.uint8).fill_(0xFF)  # The NaN that careless rounding turns into zero.
    ops.activate(x, x, activation)
    assert_rounded(x, torch.tensor([math.nan, math.inf, 0.0]))


@given(
    seed=seeds,
    dtype=st.sampled_from(FLOATS),
    form=st.sampled_from(FORMS),
    leading=st.lists(st.integers(0, 4), max_size=3),
    width=st.integers(1, 150),
)
def test_any_shape_and_stride(anywhere, seed, dtype, form, leading, width):
    torch.manual_seed(seed)
    x = anywhere.sliced((*leading, width if form[1] == "none" else 2 * width), dtype)
    check(anywhere, x.transpose(0, 1) if x.ndim > 2 else x, *form)


def test_swiglu_oai_honours_alpha_and_limit(anywhere):
    check(
        anywhere,
        anywhere.random((4, 64), torch.float32, 3),
        "swiglu_oai",
        "halves",
        alpha=0.7,
        limit=2.0,
    )


def test_agrees_with_pytorch(anywhere):
    x = torch.randn(5, 200)
    out = torch.empty_like(x)
    for activation, expected in [
        ("silu", functional.silu(x)),
        ("gelu", functional.gelu(x)),
        ("gelu_tanh", functional.gelu(x, approximate="tanh")),
    ]:
        ops.activate(out, x, activation)
        torch.testing.assert_close(out, expected)


def test_same_bits_at_any_thread_count(cpu):
    x = torch.randn(9, 40002).bfloat16()

    def compute():
        out = cpu.poisoned((9, 20001), x.dtype)
        ops.activate(out, x, "gelu", "halves")
        return out

    at_thread_counts(compute)


def test_bad_arguments():
    x, out = torch.randn(2, 8), torch.zeros(2, 4)
    with refused(r"activate: `out` must have shape \[2, 8\], got \[2, 4\]", out):
        ops.activate(out, x, "silu")
    with refused("`x` must give an even number of channels to a gate, got 7", out):
        ops.activate(out, x[:, :7], "silu", "halves")
    with refused("`gate` must be halves or interleaved for swiglu_oai", x):
        ops.activate(x, x, "swiglu_oai")
    with refused("`limit` must be 0 or more, got nan", out):
        ops.activate(out, x, "swiglu_oai", "halves", limit=math.nan)
    with refused("`out` must be exactly `x` or not overlap it", x):
        ops.activate(x[:, :4], x, "silu", "halves")
