"""Arguments that no checkpoint has, but that the checks let through, so the kernels must honour."""

import dataclasses

import pytest
import torch

from harness import assert_rounded
from quantized import (
    Weight,
    each_kind,
    packed,
    random_bytes,
    random_scales,
    random_weight,
    usual_weight,
)
from quantized_products import (
    check_both_inputs,
    check_dequantized,
    check_rows,
    inputs_of,
    multiply,
    random_input,
)
from tilewright import ops


def check_every_op(memory, weight, kind):
    check_dequantized(memory, weight.changed(memory.put))
    check_both_inputs(memory, weight, kind)


@pytest.mark.parametrize("kind", ["ggml.q4_1", "qqq.group", "aqlm.2x8", "packed.uint4"])
def test_any_format_takes_a_global_scale_of_any_dtype(anywhere, kind):
    weight = usual_weight(kind, 64, 256)
    weight.arguments["global_scale"] = torch.tensor(-0.75).half()
    scaled = {"exact": weight.exact * -0.75, "magnitude": weight.magnitude * 0.75}
    check_every_op(anywhere, dataclasses.replace(weight, **scaled), kind)


@pytest.mark.parametrize("kind", ["packed.uint4", "gptq.uint3", "marlin.uint4"])
@pytest.mark.parametrize("group_size", [0, 64])
def test_a_zero_beyond_the_range_of_the_codes(anywhere, kind, group_size):
    weight = random_weight(kind, 64, 256, group_size, zeros=255, powers_of_two=True)
    check_every_op(anywhere, weight, kind)


@pytest.mark.parametrize("format", ["rows", "packed"])
@pytest.mark.parametrize("shared", ["scales", "zeros", "offsets"])
def test_one_table_for_all_channels_beside_others_for_each(anywhere, format, shared):
    codes = random_bytes(40, 128, below=16)
    weight = random_weight(f"{format}.uint4", 40, 128, codes=codes, scales=None)
    tables = {name: random_scales((40, 2), torch.float32) for name in ("scales", "offsets")}
    tables["zeros"] = random_bytes(40, 2, below=16)
    tables[shared] = tables[shared][:1]
    scales, offsets, zeros = (each.double().repeat_interleave(64, 1) for each in tables.values())
    products = (codes - zeros) * scales
    weight = Weight(
        weight.arguments | tables, products + offsets, products.abs() + offsets.abs(), True
    )
    check_every_op(anywhere, weight, "rows.uint4")


@pytest.mark.parametrize("kind", ["packed.int8", "rows.e4m3", "packed.uint4"])
def test_groups_of_x_that_their_count_does_not_give(anywhere, kind):
    for depth, size in [(192, 128), (288, 128), (250, 96), (288, 96), (100, 128)]:
        check_rows(anywhere, usual_weight(kind, 40, depth), inputs_of(kind)[-1], (1, 40), size)


def test_repacking_asks_nothing_of_the_groups(anywhere):
    # The padded last byte makes it 34 inputs, which groups of 11 would not cut into three.
    check_every_op(anywhere, usual_weight("packed.uint4", 40, 33, 11), "packed.uint4")


def test_tiles_of_offsets_and_with_groups(anywhere):
    weight = usual_weight(
        "packed.uint4", 40, 256, 32, groups=True, zeros=torch.uint8, offsets=torch.float32
    )
    for name in ("scales", "offsets", "zeros"):  # What completes the last tile is poison.
        table = anywhere.poisoned((64, 8), weight[name].dtype)
        table[:40] = weight[name]
        weight.arguments[name] = table.view(2, 32, 8).mT.contiguous()
    check_every_op(anywhere, weight, "packed.uint4")


def test_repacking_gives_each_channel_the_scale_of_its_block(anywhere):
    weight = random_weight("rows.e4m3", 70, 256, 128, channels_per_scale=24)
    codes, scales = packed(weight)["codes"], anywhere.poisoned((3, 2, 32), torch.float32)
    ops.repack_weight(codes, **weight.arguments, scales_out=scales)
    arguments = {"codes": codes, "scales": scales, "format": "packed", "code": "e4m3"}
    check_every_op(anywhere, dataclasses.replace(weight, arguments=arguments), "packed.e4m3")


@pytest.mark.parametrize("kind", ["packed.uint4", "rows.int8", "gptq.uint4"])
def test_an_order_may_repeat_inputs(anywhere, kind):
    weight = usual_weight(kind, 40, 256)
    weight.arguments["order"] = torch.randint(256, (256,))
    check_both_inputs(anywhere, weight, kind)


@pytest.mark.parametrize("kind", ["rows.int8", "packed.int8"])
def test_zero_points_times_sums_may_pass_2_to_the_31(anywhere, kind):
    weight, sums = random_weight(kind, 32, 64, scales=None), torch.randint(-8000, 8000, (32,)).int()
    for rows in (1, 40):
        x, zeros = random_input("int8_token", rows, 64)["x"], torch.full((rows,), 2**22).int()
        out = multiply(anywhere, weight, x, x_zeros=zeros, weight_sums=sums)
        assert_rounded(out, x.double() @ weight.exact.T - 2.0**22 * sums, roundings=3)


@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (1, 1)], ids=str)
def test_a_dimension_of_one_may_have_any_stride(anywhere, shape):
    weight = random_weight("rows.int8", *shape)
    for strides in [(1, 7), (7, 1)] if shape[1] > 1 else [(3, 7), (1, 5)]:
        out = anywhere.poisoned((300,), torch.float32).as_strided(shape, strides)
        ops.dequantize_weight(out, **weight.arguments)
        assert_rounded(out, weight.exact)


@each_kind
def test_no_inputs_leave_the_bias(anywhere, kind):
    weight = random_weight(kind, 64, 256).arguments
    format = weight.get("format", "rows")
    along_k = 1 if format in ("rows", "packed", "wna16", "aqlm") else 0
    weight["codes"] = weight["codes"].narrow(along_k, 0, 0)
    if format == "marlin_sparse":
        weight["table"] = weight["table"][:0]
    bias = anywhere.random((64,), torch.float32)
    for dtype in [torch.bfloat16] + [torch.int8] * ("e4m3" not in kind and format != "aqlm"):
        out = anywhere.poisoned((3, 64), torch.float32)
        ops.quantized_linear(out, torch.empty(3, 0, dtype=dtype), **weight, bias=bias)
        assert torch.equal(out, bias.expand(3, 64))


def test_any_bytes_are_safe_as_sparse_positions(anywhere):
    weight = usual_weight("marlin_sparse.uint4", 64, 256)
    weight.arguments["table"] = anywhere.put(random_bytes(8, 256).view(torch.int16))
    for rows in (1, 40):
        assert multiply(anywhere, weight, anywhere.random((rows, 256), torch.half)).isfinite().all()
