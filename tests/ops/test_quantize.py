import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantizers
from harness import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_float,
    refused,
    seeds,
)
from quantizers import E4M3, E5M2, INT8, UINT4, ZERO_DTYPES, Quantized
from tilewright import ops

# A dtype of codes, and whether it has zeros.
KINDS = [(INT8, False), (INT8, True), (UINT4, False), (UINT4, True), (E4M3, False), (E5M2, False)]
each_kind = pytest.mark.parametrize(("code", "asymmetric"), KINDS, ids=str)


def codes_for(memory, x, code):
    width = math.ceil(x.shape[-1] / 2) if code is UINT4 else x.shape[-1]
    return memory.poisoned((*x.shape[:-1], width), code)


def check(memory, x, code, shape, asymmetric=False, scale_dtype=torch.float32, **options):
    """Dynamic scales and their codes, and then the same codes from static scales."""
    expected = quantizers.quantize(x, code, shape, asymmetric, scale_dtype, **options)
    flipped = shape[::-1]  # Tables are stored by columns.
    scales = memory.poisoned(flipped, scale_dtype).t()
    zeros = memory.poisoned(flipped, ZERO_DTYPES[code]).t() if asymmetric else None
    got = Quantized(codes_for(memory, x, code), scales, zeros)
    ops.quantize(got.codes, x, scales, zeros, **options)
    assert_same_bits(scales, expected.scales)
    if asymmetric:
        assert_same_bits(zeros, expected.zeros)
    assert_same_bits(got.codes, expected.codes)
    if options.get("formula") != "ratio":
        again = codes_for(memory, x, code)
        kept = {name: options[name] for name in ("group_size", "formula") if name in options}
        ops.quantize(again, x, scales, zeros, static=True, **kept)
        assert_same_bits(again, expected.codes)
        assert_same_bits(scales, expected.scales)
    return got


@each_kind
def test_rows_and_tensors_around_each_vector_width(anywhere, code, asymmetric):
    widths = (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 100, 1000, 16400)
    for index, width in enumerate(widths):
        x = anywhere.random((3, width), FLOATS[index % 3], scale=3)
        for shape in ((3,), (1,)):
            check(anywhere, x, code, shape, asymmetric)


@each_kind
def test_groups_are_within_half_a_step_of_x(anywhere, code, asymmetric):
    for size, width in [(2, 70), (32, 576), (32, 1101), (128, 4096), (48, 100), (2100, 5000)]:
        x = anywhere.put((torch.randn(3, width) * torch.rand(width) * 9 + 1).bfloat16())
        got = check(anywhere, x, code, (3, math.ceil(width / size)), asymmetric, group_size=size)
        errors = (quantizers.dequantize(*got, size, width) - x.double()).abs()
        step = got.scales.double().repeat_interleave(size, 1)[:, :width]
        if code in ZERO_DTYPES:
            assert (errors <= step * 0.502).all()
        else:
            assert (errors <= x.abs() * torch.finfo(code).eps / 2 + step * 2**-10).all()


@given(
    seed=seeds,
    dtype=st.sampled_from(FLOATS),
    scale_dtype=st.sampled_from(FLOATS),
    kind=st.sampled_from(KINDS),
    formula=st.sampled_from(["reciprocal", "divide"]),
    leading=st.lists(st.integers(1, 4), max_size=3),
    width=st.integers(1, 300),
    size=st.integers(1, 70),
)
def test_any_shape_and_stride(
    anywhere, seed, dtype, scale_dtype, kind, formula, leading, width, size
):
    torch.manual_seed(seed)
    x = anywhere.sliced((*leading, width), dtype)
    x = x.transpose(0, 1) if x.ndim > 2 else x
    size += size % 2 if kind[0] is UINT4 else 0
    shape = (math.prod(leading), math.ceil(width / size))
    check(anywhere, x, kind[0], shape, kind[1], scale_dtype, group_size=size, formula=formula)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_the_formulas_differ_next_to_ties(anywhere, asymmetric):
    ties = torch.arange(-127, 127) + 0.5
    x = torch.cat((ties, torch.tensor([127, -128 + (not asymmetric)]))) * (torch.rand(40, 1) + 0.5)
    formulas = ["reciprocal", "divide"] + ([] if asymmetric else ["ratio"])
    codes = [check(anywhere, x, INT8, (40, 1), asymmetric, formula=each).codes for each in formulas]
    assert len({bytes(each.numpy().data) for each in codes}) == len(formulas)


@each_kind
def test_zero_constant_and_tiny_rows_dequantise_to_themselves(anywhere, code, asymmetric):
    x = torch.tensor([0, 3.5, -0.25, 1e30, 1e-30, 1e-42, 1000]).unsqueeze(1).repeat(1, 37)
    x[-1, 5] = 1000.0001  # Its own zero point would not fit in an int32.
    got = check(anywhere, x, code, (7,), asymmetric)
    assert got.scales[0] == 0
    values = quantizers.dequantize(*got, width=37)
    torch.testing.assert_close(values, x.double(), rtol=1e-6, atol=1e-37)


@each_kind
def test_nan_leaves_the_scale_alone(anywhere, code, asymmetric):
    x = torch.randn(2, 50)
    x[0, [0, 17, 49]] = math.nan
    for shape in ((2, 1), (1,)):
        assert check(anywhere, x, code, shape, asymmetric).scales.isfinite().all()


@pytest.mark.parametrize("code", [INT8, E4M3, E5M2], ids=str)
def test_bounds_on_amax(anywhere, code):
    x = torch.randn(3, 64) * torch.tensor([[1e-4], [1], [100]])
    got = check(anywhere, x, code, (3,), min_amax=0.125, max_amax=torch.tensor([20.0]))
    amax = got.scales * quantizers.RANGES[code][1]
    assert amax.tolist() == pytest.approx([0.125, x[1].abs().max().item(), 20])


@pytest.mark.parametrize("formula", ["reciprocal", "divide"])
@pytest.mark.parametrize("code", [INT8, E4M3, E5M2], ids=str)
def test_static_scales_saturate_every_16_bit_input(anywhere, code, formula):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    x = anywhere.put(x[~x.isnan()])
    zeros = torch.tensor([-301], dtype=torch.int32) if code is INT8 else None
    for scale in (torch.tensor(0.37), torch.tensor([[-0.011]])):
        out = codes_for(anywhere, x, code)
        ops.quantize(out, x, scale, zeros, static=True, formula=formula)
        assert_same_bits(out, quantizers.codes_of(x, code, scale, zeros, formula=formula))


def test_a_static_scale_for_each_column(anywhere):
    x, scales = torch.randn(5, 40), torch.rand(1, 40).expand(5, 40) / 50
    out = codes_for(anywhere, x, E4M3)
    ops.quantize(out, x, scales, static=True)
    assert_same_bits(out, quantizers.codes_of(x, E4M3, scales))


def test_a_tensor_of_many_blocks(anywhere):
    x = torch.randn(700, 1500).bfloat16()
    x[-1, -1], x[300, 7] = 9, -7
    check(anywhere, x, INT8, (1,), asymmetric=True)


@each_float
@pytest.mark.parametrize("code", [INT8, E4M3, E5M2], ids=str)
def test_dequantize_every_code(anywhere, dtype, code):
    every = torch.arange(256, dtype=torch.uint8).view(code)
    for width, shape, size in [(9000, (), 0), (301, (2,), 0), (301, (2, 7), 44), (5, (2, 5), 0)]:
        codes = anywhere.put(every.repeat(80)[: 2 * width].view(2, width))
        scales = torch.rand(shape) / 2
        zeros = torch.randint(-200, 200, shape, dtype=torch.int32) if code is INT8 else None
        out = anywhere.poisoned(codes.shape, dtype)
        ops.dequantize(out, codes, scales, zeros, group_size=size)
        assert_rounded(out, quantizers.dequantize(codes, scales, zeros, size))


@pytest.mark.parametrize("shape", [(1,), (9,), (9, 626)], ids=str)
def test_same_bits_at_any_thread_count(cpu, shape):
    x = torch.randn(9, 20001).bfloat16()
    size = 32 if len(shape) == 2 else 0
    expected = quantizers.quantize(x, INT8, shape, group_size=size).codes

    def compute():
        out = codes_for(cpu, x, INT8)
        ops.quantize(out, x, torch.empty(shape), group_size=size)
        return out

    assert_same_bits(at_thread_counts(compute), expected)


def test_bad_arguments():
    x, out, scales = torch.randn(2, 10), torch.zeros(2, 10, dtype=INT8), torch.zeros(2, 2)
    zeros, one = torch.zeros(2, 2, dtype=torch.int32), torch.ones(1)
    for message, arguments, options in [
        (r"`out` must have shape \[2, 5\], got \[2, 10\]", (out.view(UINT4), x, scales), {}),
        (r"`scales` must have shape \[2\], got \[4\]", (out, x, scales.view(4)), {}),
        (r"`zeros` must have shape \[2, 2\], got \[2\]", (out, x, scales, zeros[0]), {}),
        ("`zeros` must be left out for fp8", (out.view(E4M3), x, scales, zeros), {}),
        ("`scales` must have 3 columns for 10 values in groups of 4", (), {"group_size": 4}),
        ("`group_size` must be 0 or more, got -1", (), {"group_size": -1}),
        ("`group_size` must be even for 4-bit", (out.view(UINT4)[:, :5], x, scales), {}),
        ("`min_amax` must be finite and 0 or more", (), {"min_amax": math.nan}),
        ("`min_amax` must be 0 with static", (), {"min_amax": 1.0, "static": True}),
        ("`max_amax` must be left out with static", (out, x, scales, zeros), {"max_amax": one}),
        ("`max_amax` must have one element, got 2", (), {"max_amax": torch.ones(2)}),
        ("`formula` must be reciprocal or divide", (out, x, one), {"formula": "ratio"}),
        ("`scales` must not overlap itself", (out, x, one.expand(2)), {}),
    ]:
        with refused(f"^quantize: {message}", out, scales, zeros, one):
            ops.quantize(*(arguments or (out, x, scales)), **options)
    with refused("`zeros` must be int32, got uint8", out, scales, error=TypeError):
        ops.quantize(out, x, scales, zeros.byte())
    with refused("dequantize: `codes` must be int8 or", x, error=TypeError):
        ops.dequantize(x, out.view(UINT4), scales)
