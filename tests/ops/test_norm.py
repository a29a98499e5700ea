import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_float,
    refused,
    seeds,
)
from tilewright import ops

FEATURES = ["weight", "gemma", "bias", "residual", "alpha", "residual_out", "in_place"]
FORMS = {
    "bare": set(),
    "plain": {"weight"},
    "gemma": {"weight", "gemma"},
    "fused_add": {"weight", "residual", "residual_out", "in_place"},
    "alpha": {"weight", "residual", "alpha", "residual_out"},
    "sum_not_kept": {"weight", "residual", "in_place"},
    "bias": {"weight", "bias", "residual", "residual_out"},
}


def check(memory, x, features, out_dtype=None):
    dtype, width = x.dtype, x.shape[-1]
    options = {
        "weight": memory.random((width,), dtype) if "weight" in features else None,
        "eps": 1e-5,
        "weight_offset": 1.0 if "gemma" in features else 0.0,
        "bias": memory.random((width,), dtype) if "bias" in features else None,
    }
    z, fusion = x.clone(), {}
    if "residual" in features:
        residual = memory.random(x.shape, dtype)
        scale = 0.375 if "alpha" in features else 1.0
        z = (references.exact(x) + scale * references.exact(residual)).float().to(dtype)
        fusion = {"residual": residual, "residual_scale": scale}
        if "residual_out" in features:
            fresh = memory.poisoned(x.shape, dtype)
            fusion["residual_out"] = residual if "in_place" in features else fresh
    out = x if "in_place" in features else memory.poisoned(x.shape, out_dtype or dtype)
    rstd = memory.poisoned(x.shape[:-1], torch.float32)

    ops.rms_norm(out, x, **options, **fusion, rstd=rstd)

    expected, expected_rstd = references.rms_norm(z, **options)
    unbiased = expected - (references.exact(options["bias"]) if "bias" in features else 0)
    assert_rounded(out, expected, slack=1e-6 * unbiased.abs())
    assert_rounded(rstd, expected_rstd.squeeze(-1), roundings=16)
    if "residual_out" in fusion:
        assert_same_bits(fusion["residual_out"], z)


@each_float
@pytest.mark.parametrize("form", FORMS)
def test_every_form_around_each_vector_width(anywhere, dtype, form):
    for width in (1, 8, 15, 16, 17, 31, 32, 33, 64, 576, 1000, 4096, 4099, 20000):
        check(anywhere, anywhere.random((5, width), dtype), FORMS[form])


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["bare", "plain", "gemma", "alpha", "bias"])
def test_an_f32_stream_has_a_narrow_result(anywhere, form, out_dtype):
    for width in (1, 17, 36, 576, 20000):
        check(anywhere, anywhere.random((19, width), torch.float32), FORMS[form], out_dtype)


def test_a_narrow_result_cannot_stand_in_for_x_or_the_sum():
    x, out = torch.randn(2, 8), torch.zeros(2, 8, dtype=torch.bfloat16)
    with refused("`residual` must come with a `residual_out`", out):
        ops.rms_norm(out, x, residual=x.clone())
    with refused("overlap", x):
        ops.rms_norm(x.view(torch.bfloat16).flatten()[:16].view(2, 8), x)


@given(
    seed=seeds,
    dtype=st.sampled_from(FLOATS),
    features=st.sets(st.sampled_from(FEATURES)),
    leading=st.lists(st.integers(0, 5), max_size=3),
    width=st.integers(1, 300),
)
def test_any_shape_and_stride(anywhere, seed, dtype, features, leading, width):
    torch.manual_seed(seed)
    x = anywhere.sliced((*leading, width), dtype)
    check(anywhere, x.transpose(0, 1) if x.ndim > 2 else x, features)


def test_heads_of_a_fused_projection(anywhere):
    fused = anywhere.random((6, 3 * 64), torch.bfloat16)
    before = fused.clone()
    check(anywhere, fused[:, 64:128].view(6, 4, 16), {"weight", "in_place"})
    assert_same_bits(fused[:, :64], before[:, :64])
    assert_same_bits(fused[:, 128:], before[:, 128:])


def test_f16_squares_do_not_overflow(anywhere):
    check(anywhere, anywhere.put(torch.full((2, 512), 60000.0, dtype=torch.float16)), {"weight"})


def test_agrees_with_pytorch(anywhere):
    x, weight = anywhere.random((7, 300), torch.float32), anywhere.random((300,), torch.float32)
    out = torch.empty_like(x)
    ops.rms_norm(out, x, weight, 1e-5)
    torch.testing.assert_close(out, torch.rms_norm(x, [300], weight, 1e-5))


def test_same_bits_at_any_thread_count_and_in_any_batch(anywhere):
    x = anywhere.random((70, 2000), torch.bfloat16)

    def normalize(rows):
        out = torch.empty_like(rows)
        ops.rms_norm(out, rows)
        return out

    assert_same_bits(at_thread_counts(lambda: normalize(x))[33], normalize(x[33]))


def test_bad_arguments(anywhere):
    x, out = anywhere.random((2, 8), torch.float32), anywhere.poisoned((2, 8), torch.float32)
    with refused(r"rms_norm: `weight` must have shape \[8\], got \[7\]", out):
        ops.rms_norm(out, x, x[0, :7])
    with refused("`weight` must be float32, got float16", out, error=TypeError):
        ops.rms_norm(out, x, x[0].half())
    with refused("`eps` must be 0 or more, got -1", out):
        ops.rms_norm(out, x, eps=-1)
    with refused("`residual_out` must come with a `residual`", out):
        ops.rms_norm(out, x, residual_out=x.clone())
    with refused(r"`rstd` must have shape \[2\], got \[3\]", out):
        ops.rms_norm(out, x, rstd=x.new_empty(3))
    with refused("`out` must not overlap `residual`", out):
        ops.rms_norm(out, x, residual=out)
