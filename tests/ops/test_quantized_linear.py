"""Every format and option of `quantized_linear`, against float64."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import FLOATS, assert_rounded, seeds
from quantized import (
    E4M3,
    KINDS,
    SCALED_KINDS,
    each_kind,
    has_zeros,
    random_scales,
    random_weight,
    usual_weight,
)
from quantized_products import (
    assert_product,
    check,
    check_both_inputs,
    check_rows,
    inputs_of,
    multiply,
    random_input,
    skip_f32_on_a_gpu,
    strided,
    weight_options,
    with_margin,
)
from tilewright import ops

ZERO_KINDS = [kind for kind in SCALED_KINDS if has_zeros(kind)]


@functools.cache
def shared_weight(on_gpu, *description):
    """Packing takes longer than a test. `on_gpu` is in the key, for the "packed" format."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return usual_weight(*description)


@pytest.mark.parametrize(
    ("kind", "x_kind"), [(kind, x_kind) for kind in KINDS for x_kind in inputs_of(kind)]
)
def test_every_format_and_input(anywhere, kind, x_kind):
    skip_f32_on_a_gpu(anywhere, x_kind)
    weight = functools.partial(shared_weight, anywhere.on_gpu, kind)
    # One scale for x takes the kernels that one for each row does, so it meets ungrouped weights.
    if x_kind.endswith("tensor"):
        check_rows(anywhere, weight(128, 256, 0), x_kind, (1, 16, 70))
        return
    check_rows(anywhere, weight(128, 512), x_kind, (1, 2, 16, 17, 70), 128)
    check_rows(anywhere, weight(37, 141, 32), x_kind, (3, 1, 300, 5))


@pytest.mark.parametrize("kind", SCALED_KINDS)
def test_one_scale_for_each_channel_rounds_no_weight(anywhere, kind):
    check_both_inputs(anywhere, random_weight(kind, 45, 203), kind)
    check_both_inputs(anywhere, usual_weight(kind, 128, 384, 0), kind)


@pytest.mark.parametrize("kind", SCALED_KINDS)
def test_groups_of_any_size_and_a_shorter_last_one(anywhere, kind):
    # Powers of two leave nothing to round, so one wrong code, zero or scale fails.
    for group_size, depth in [(2, 96), (16, 256), (24, 224), (64, 256), (128, 352)]:
        weight = usual_weight(kind, 64, depth, group_size, powers_of_two=True)
        check_both_inputs(anywhere, weight, kind)


def test_a_cpu_reads_floats_that_each_hold_a_byte(cpu):
    for shape in [(37, 141), (64, 1030)]:
        weight = usual_weight("rows.uint4", *shape, 32, powers_of_two=True)
        weight.arguments["codes"] = weight["codes"].float()
        check_both_inputs(cpu, weight, "rows.uint4")


@pytest.mark.parametrize("kind", ZERO_KINDS)
def test_zeros_of_every_kind_and_offsets(anywhere, kind):
    for options in [{"zeros": None}, {"zeros": 0}, {"zeros": torch.uint8}, {"scales": None}]:
        check_both_inputs(
            anywhere, usual_weight(kind, 72, 256, powers_of_two=True, **options), kind
        )
    for group_size, zeros in [(0, torch.int32), (64, 3)]:
        weight = usual_weight(kind, 72, 256, group_size, zeros=zeros, offsets=torch.bfloat16)
        check_both_inputs(anywhere, weight, kind)


@pytest.mark.parametrize("kind", [kind for kind in SCALED_KINDS if "sparse" not in kind])
def test_act_order_by_groups_by_order_or_both(anywhere, kind):
    for options in [{"groups": True}, {"order": True}, {"groups": True, "order": True}]:
        weight = usual_weight(kind, 64, 256, 32, powers_of_two=True, **options)
        check_both_inputs(anywhere, weight, kind)


@pytest.mark.parametrize("kind", ["rows.e4m3", "packed.e4m3", "packed.int8", "gptq.uint4"])
def test_block_scales_with_partial_blocks(anywhere, kind):
    for shape, channels, group_size in [
        ((256, 384), 128, 128),
        ((150, 300), 64, 128),
        ((50, 70), 7, 0),
    ]:
        weight = random_weight(kind, *shape, group_size, channels_per_scale=channels)
        for x_kind in ("bf16", inputs_of(kind)[-1]):
            check_rows(anywhere, weight, x_kind, (1, 16, 70), 128)


@pytest.mark.parametrize("kind", ["rows.int8", "packed.e4m3", "columns.int8", "awq.uint4"])
def test_scales_as_a_vector_a_scalar_or_not_at_all(anywhere, kind):
    each_channel = random_weight(kind, 72, 128, tiles=False)
    check_both_inputs(anywhere, each_channel.changed(lambda each: each.squeeze()), kind)
    for shape in [(), (1,), (1, 1)]:
        weight = random_weight(kind, 72, 128, channels_per_scale=72)
        del weight.arguments["channels_per_scale"]
        weight.arguments["scales"] = weight["scales"].view(shape)
        check_both_inputs(anywhere, weight, kind)
    check_both_inputs(anywhere, random_weight(kind, 72, 128, scales=None), kind)


@pytest.mark.parametrize("format", ["rows", "packed"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_fp4(anywhere, format, name):
    options = {"scales": E4M3, "global_scale": 0.037} if name == "nvfp4" else {}
    for shape in [(128, 512), (35, 208)]:
        weight = usual_weight(f"{format}.e2m1", *shape, 16 if options else 32, **options)
        check_both_inputs(anywhere, weight, "rows.e2m1")


@pytest.mark.parametrize("kind", ["rows.int8", "packed.int8", "gptq.uint4"])
@pytest.mark.parametrize("sums_dtype", [torch.int32, torch.float32], ids=["int32", "float32"])
def test_zero_points_of_x(anywhere, kind, sums_dtype):
    scales = random_scales((72, 1), torch.float32, 2**-8)
    weight = random_weight(kind, 72, 256, scales=scales)
    # Not the true sums, which a kernel could have worked out for itself.
    sums = anywhere.put(torch.randint(-5000, 5000, (72,)).to(sums_dtype))
    lost = sums.double() * (scales.double().T if sums_dtype is torch.int32 else 1)
    for rows, shape in [(1, (1,)), (5, (5, 1)), (70, (70,)), (70, (1,)), (17, None)]:
        given = random_input("int8_token", rows, 256)
        zeros = shape and anywhere.put(torch.randint(-300, 300, shape, dtype=torch.int32))
        out = multiply(anywhere, weight, **given, x_zeros=zeros, weight_sums=sums)
        products = given["x"].double() @ weight.exact.T
        losses = lost * (zeros.view(-1, 1) if shape else 1)
        slack = 3e-7 * (products.abs() + losses.abs()) * given["x_scales"].abs()
        assert_rounded(out, (products - losses) * given["x_scales"], slack, roundings=4)


@each_kind
def test_gates_wherever_they_split(anywhere, kind):
    for gate, channels, rows in [("halves", 128, 1), ("halves", 46, 20), ("interleaved", 46, 3)]:
        weight = usual_weight(kind, channels, 128, 64, powers_of_two=True)
        channels, depth = weight.exact.shape
        options = {"bias": anywhere.random((channels,), torch.float32), "activation": "silu"}
        for x_kind in inputs_of(kind)[1::3]:
            check(anywhere, weight, **random_input(x_kind, rows, depth), gate=gate, **options)


@pytest.mark.parametrize("rows", [1, 9, 130])
@pytest.mark.parametrize("kind", ["packed.uint4", "rows.int8", "packed.e4m3", "ggml.q4_k"])
def test_adds_to_its_output_in_place(anywhere, kind, rows):
    weight = usual_weight(kind, 128, 256, 0)
    for x_kind in inputs_of(kind)[::4]:
        given = random_input(x_kind, rows, 256) | {"product_scale": -0.5, "residual_scale": 3.0}
        out = anywhere.random((rows, 128), torch.bfloat16)
        before = out.clone()
        ops.quantized_linear(out, **weight.arguments, **given, residual=out)
        assert_product(out, weight, **given, residual=before, on_gpu=anywhere.on_gpu)


@each_kind
def test_strided_tensors(anywhere, kind):
    weight = strided(anywhere, usual_weight(kind, 64, 256, 64, tiles=False))
    for x_kind in inputs_of(kind)[::5]:
        for rows in (2, 40):
            given = random_input(x_kind, rows, 256)
            given = {name: with_margin(anywhere, each, 3) for name, each in given.items()}
            if "x_scales" in given:
                given["x_scales"] = given["x_scales"].T.contiguous().T
            out = anywhere.sliced((rows, 64), torch.float32)
            ops.quantized_linear(out, **weight.arguments, **given)
            assert_product(out, weight, **given, on_gpu=anywhere.on_gpu)


_FORMS = [
    {},
    {"activation": "gelu"},
    {"activation": "gelu_tanh", "gate": "halves"},
    {"activation": "swiglu_oai", "gate": "interleaved", "alpha": 1.25, "limit": 1.5},
]


@pytest.mark.parametrize("kinds", [SCALED_KINDS, KINDS], ids=["scaled", "all"])
@given(
    seed=seeds,
    data=st.data(),
    leading=st.lists(st.integers(1, 9), min_size=1, max_size=2),
    shape=st.tuples(st.integers(1, 100), st.integers(1, 300)),
    dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 3),
    form=st.sampled_from(_FORMS),
    extras=st.sets(st.sampled_from(["bias", "residual", "product_scale", "strides"])),
)
def test_any_shape_option_and_epilogue(
    anywhere, kinds, seed, data, leading, shape, dtypes, form, extras
):
    torch.manual_seed(seed)
    kind = data.draw(st.sampled_from(kinds))
    options = data.draw(weight_options(kind))
    x_kinds = [
        each
        for each in inputs_of(kind)
        if not (each == "f32" and anywhere.on_gpu) and not ("group" in each and options["order"])
    ]
    sides = 2 if "gate" in form else 1
    weight = random_weight(kind, shape[0] * sides, shape[1], **options)
    weight = strided(anywhere, weight) if "strides" in extras else weight.changed(anywhere.put)
    channels, depth = weight.exact.shape
    given = random_input(data.draw(st.sampled_from(x_kinds)), torch.Size(leading).numel(), depth)
    given["x"] = with_margin(anywhere, given["x"].view(*leading, depth), 3 * ("strides" in extras))
    if "bias" in extras:
        given["bias"] = anywhere.random((channels,), dtypes[1])
    if "residual" in extras:
        given["residual"] = anywhere.sliced((*leading, channels // sides), dtypes[2])
        given["residual_scale"] = -0.75
    if "product_scale" in extras:
        given["product_scale"] = 0.375
    check(anywhere, weight, out_dtype=dtypes[0], **given, **form)
