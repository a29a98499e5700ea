"""The inputs on which quantised GEMMs tend to go wrong."""

import math

import pytest
import torch

from harness import assert_rounded, assert_same_bits, at_thread_counts, untouched_memory
from quantized import (
    E4M3,
    SCALED_KINDS,
    each_kind,
    every_code,
    every_scale,
    packed,
    random_weight,
    scaled_weight,
    usual_weight,
)
from quantized_products import assert_product, check, inputs_of, multiply, random_input
from tilewright import ops


def one_hot_products(memory, weight, dtype, rows):
    """The weight as `quantized_linear` sees it, from calls with `rows` rows."""
    inputs = torch.eye(weight.exact.shape[1], dtype=dtype).split(rows)
    return torch.cat([multiply(memory, weight, x) for x in inputs]).T


@pytest.mark.parametrize("kind", SCALED_KINDS)
def test_every_code_is_read_exactly(anywhere, kind):
    weight = every_code(kind)
    for dtype, rows in [(torch.bfloat16, 4), (torch.bfloat16, 32), (torch.float16, 16)]:
        assert torch.equal(one_hot_products(anywhere, weight, dtype, rows), weight.exact)


@pytest.mark.parametrize("format", ["rows", "packed"])
@pytest.mark.parametrize("dtype", [E4M3, torch.uint8], ids=["nvfp4", "mxfp4"])
def test_every_scale_is_read_exactly(anywhere, format, dtype):
    # Up to where a weight overflows. bf16 instructions flush the few that are subnormal.
    weight = every_scale(f"{format}.e2m1", dtype, largest=250)
    for rows in (4, 64):
        got = one_hot_products(anywhere, weight, torch.bfloat16, rows)
        assert_rounded(got, weight.exact, slack=2**-125, roundings=0)


@each_kind
def test_each_weight_alone(anywhere, kind):
    weight = usual_weight(kind, 32, 256, 32)
    dtype = torch.float16 if anywhere.on_gpu else torch.float32
    roundings = 0 if dtype is torch.float32 or not weight.may_round else 3
    slack = (weight.magnitude + 2**-14) * (roundings * 2**-11 + 2**-21)
    assert_rounded(one_hot_products(anywhere, weight, dtype, 256), weight.exact, slack)


@pytest.mark.parametrize("kind", ["rows.int8", "packed.int8", "columns.int8", "gptq.uint8"])
@pytest.mark.parametrize("depth", [512, 65536])
def test_int8_extremes_sum_exactly(anywhere, kind, depth):
    codes = torch.tensor([0, 127, 128, 255], dtype=torch.uint8).repeat(4)[:, None].repeat(1, depth)
    weight = random_weight(kind, 16, depth, codes=codes, scales=None)
    for rows in (2, 34):
        x = torch.tensor([-128, 127], dtype=torch.int8).repeat(rows // 2)[:, None].repeat(1, depth)
        x[:, 5] = 1  # Lost by any sum in f32, once the sums below take the rest away.
        exact = x.double() @ weight.exact.T
        assert torch.equal(multiply(anywhere, weight, x), exact.float())
        out = multiply(anywhere, weight, x, weight_sums=exact[1].int() - 3)
        assert (out[1::2] == 3).all()


@pytest.mark.parametrize("kind", ["rows.int8", "packed.int8", "marlin.uint8", "packed.e4m3"])
@pytest.mark.parametrize("group_size", [0, 128])
def test_an_f16_result_whose_unscaled_sum_passes_65504(anywhere, kind, group_size):
    codes = torch.full((64, 256), 250 if "uint" in kind else 120, dtype=torch.uint8)
    # Equal terms would add up the roundings of other scales, which the tolerance takes as random.
    weight = random_weight(kind, 64, 256, group_size, codes=codes, powers_of_two=True)
    for rows in (1, 40):
        check(anywhere, weight, torch.full((rows, 256), 100.0).half(), torch.float16)
        given = random_input(inputs_of(kind)[4], rows, 256)
        given["x"].fill_(96)
        check(anywhere, weight, out_dtype=torch.float16, **given)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("packed.e4m3", {"channels_per_scale": 128}),
        ("rows.e4m3", {"channels_per_scale": 128}),
        ("packed.uint4", {"zeros": torch.int32}),
        ("awq.uint4", {"zeros": torch.int32}),
        ("packed.int8", {"group_size": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensor_parallel_shapes_with_a_partial_block(anywhere, kind, options):
    for channels, depth in [(24, 7392), (2736, 160)]:
        weight = random_weight(kind, channels, depth, **{"group_size": 128} | options)
        for rows, x_kind in [(1, "bf16"), (17, "f16"), (3, inputs_of(kind)[-1])]:
            check(anywhere, weight, **random_input(x_kind, rows, depth, 128))


def test_act_order_shards_along_k_sum_to_the_whole(anywhere):
    whole = usual_weight("gptq.uint4", 72, 768, groups=True, powers_of_two=True)
    x = torch.randn(5, 768).bfloat16()
    total = anywhere.poisoned((5, 72), torch.float32).zero_()
    for start, stop in [(0, 200), (200, 768)]:
        shard = {
            "codes": whole["codes"][start // 8 : stop // 8],
            "groups": whole["groups"][start:stop],
        }
        ops.quantized_linear(total, x[:, start:stop], **whole.arguments | shard, residual=total)
    assert_product(total, whole, x, on_gpu=anywhere.on_gpu)


@each_kind
def test_nan_and_infinity_stay_in_their_rows(anywhere, kind):
    weight = usual_weight(kind, 40, 100, 32)
    for rows in (4, 20):
        x = torch.randn(rows, weight.exact.shape[1]).bfloat16()
        clean = multiply(anywhere, weight, x)
        x[1, :4], x[2, -4:] = math.nan, math.inf
        out = multiply(anywhere, weight, x)
        assert out[1].isnan().all()
        assert not out[2].isfinite().any()
        assert_same_bits(out[[0, *range(3, rows)]], clean[[0, *range(3, rows)]])


@pytest.mark.parametrize(
    "kind", ["packed.uint4", "packed.int8", "rows.e4m3", "gptq.uint3", "marlin.uint4", "ggml.q4_k"]
)
def test_same_bits_at_any_thread_count(cpu, kind):
    weight = usual_weight(kind, 300, 1280)
    for x_kind in inputs_of(kind)[::5]:
        for rows in (1, 40):
            given = random_input(x_kind, rows, 1280) | {"activation": "silu", "gate": "halves"}
            at_thread_counts(lambda given=given: multiply(cpu, weight, **given), (1, 2, 7))


def test_the_far_end_of_a_packed_weight_past_2_to_the_31_bytes():
    channels, depth = 2**19 + 64, 4096
    last = packed(scaled_weight("rows", "int8", 64, depth, scales=None))
    codes = untouched_memory((channels, depth), torch.uint8)
    codes[-64:] = last["codes"]  # Whole tiles pack alike wherever they lie.
    x, out = random_input("int8_tensor", 1, depth)["x"], torch.empty(1, channels)
    ops.quantized_linear(out, x, codes, format="packed")
    assert torch.equal(out[:, -64:], (x.double() @ last.exact.T).float())
