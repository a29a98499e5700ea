"""The fused quantisers give the bits of their two steps, which have references of their own."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantizers
from harness import FLOATS, assert_same_bits, at_thread_counts, refused, seeds
from quantizers import E4M3, INT8, UINT4, ZERO_DTYPES
from tilewright import ops

# The codes, whether they have zeros, and the size of a group, or None for one static scale.
SCHEMES = [(INT8, False, 0), (INT8, True, 0), (E4M3, False, 128), (INT8, False, 32)]
SCHEMES += [(UINT4, True, 22), (E4M3, False, 1040), (E4M3, False, None)]
GATES = [("silu", "halves"), ("gelu", "none"), ("swiglu_oai", "interleaved")]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def check(memory, fused, x, between, scheme, **options):
    """`between` is the result of the first step."""
    code, asymmetric, size = scheme
    if size is None:
        scales, zeros = torch.tensor([0.02]), None
        expected = quantizers.Quantized(quantizers.codes_of(between, code, scales), scales, None)
    else:
        groups = math.ceil(between.shape[-1] / size) if size else 1
        shape = (math.prod(x.shape[:-1]), groups)
        expected = quantizers.quantize(between, code, shape, asymmetric, group_size=size)
        scales = memory.poisoned(shape, torch.float32)
        zeros = memory.poisoned(shape, ZERO_DTYPES[code]) if asymmetric else None
    out = memory.poisoned(expected.codes.shape, code)
    fused(out, x, scales, zeros, static=size is None, group_size=size or 0, **options)
    assert_same_bits(scales, expected.scales)
    assert_same_bits(out, expected.codes)
    if asymmetric:
        assert_same_bits(zeros, expected.zeros)


def check_norm(memory, x, scheme, residual=None, **options):
    between, rstd = torch.empty_like(x), memory.poisoned((2, *x.shape[:-1]), torch.float32)
    sums = None if residual is None else torch.empty_like(x)
    ops.rms_norm(between, x, residual=residual, residual_out=sums, rstd=rstd[0], **options)
    options |= {"residual": residual, "residual_out": residual, "rstd": rstd[1]}
    check(memory, ops.rms_norm_quantize, x, between, scheme, **options)
    assert_same_bits(rstd[1], rstd[0])
    if residual is not None:
        assert_same_bits(residual, sums)


def check_activation(memory, x, scheme, activation, gate):
    between = x.new_empty(*x.shape[:-1], x.shape[-1] // (1 if gate == "none" else 2))
    ops.activate(between, x, activation, gate)
    check(memory, ops.activate_quantize, x, between, scheme, activation=activation, gate=gate)


@each_scheme
def test_norm_at_real_and_odd_widths(anywhere, scheme):
    for index, width in enumerate((1, 128, 576, 577, 4096, 33000, 17008)):
        dtype = FLOATS[index % 3]
        x, weight = anywhere.random((3, width), dtype), anywhere.random((width,), dtype)
        check_norm(anywhere, x, scheme, weight=weight)
        check_norm(anywhere, x, scheme, anywhere.random(x.shape, dtype), weight=weight)


@each_scheme
def test_activation_at_real_and_odd_widths(anywhere, scheme):
    for index, width in enumerate((1, 1536, 1537, 17008)):
        for activation, gate in GATES:
            x = anywhere.random((3, width * (1 if gate == "none" else 2)), FLOATS[index % 3], 3)
            check_activation(anywhere, x, scheme, activation, gate)


@given(
    seed=seeds,
    dtype=st.sampled_from(FLOATS),
    scheme=st.sampled_from(SCHEMES),
    form=st.sampled_from(GATES),
    leading=st.lists(st.integers(1, 4), max_size=2),
    half=st.integers(1, 150),
)
def test_any_shape_and_stride(anywhere, seed, dtype, scheme, form, leading, half):
    torch.manual_seed(seed)
    x, residual = (anywhere.sliced((*leading, 2 * half), dtype) for _ in range(2))
    check_activation(anywhere, x, scheme, *form)
    bias = anywhere.random((2 * half,), dtype)
    check_norm(anywhere, x, scheme, residual, bias=bias, eps=0.1, residual_scale=0.5)


def test_a_residual_that_is_not_stored(anywhere):
    x, residual, between = torch.randn(3, 4, 100).bfloat16()
    ops.rms_norm(between, x, residual=residual)
    check(anywhere, ops.rms_norm_quantize, x, between, SCHEMES[0], residual=residual)


def test_same_bits_at_any_thread_count(cpu):
    x = torch.randn(9, 40000).bfloat16()

    def compute():
        out, scales = cpu.poisoned((9, 60000), INT8), torch.empty(9, 625)
        ops.rms_norm_quantize(out[:, :40000], x, scales)
        ops.activate_quantize(out[:, 40000:], x, scales, activation="silu", gate="halves")
        return out

    at_thread_counts(compute)


@pytest.mark.parametrize("op", ["rms_norm_quantize", "activate_quantize"])
def test_one_dynamic_scale_would_need_two_passes(op):
    out, scales = torch.zeros(2, 8, dtype=INT8), torch.zeros(1)
    with refused(f"{op}: `scales` must be static, or have a row for each row of `x`", out, scales):
        getattr(ops, op)(out, torch.randn(2, 8), scales)
