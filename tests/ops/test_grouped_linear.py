"""Products in which each row has its own matrix, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_device,
    refused,
    seeds,
    untouched_memory,
)
from quantized import random_scales
from quantized_products import FLOAT_INPUTS, inputs_of, random_input, with_margin
from routes import random_ids
from stacks import (
    FLOAT_KINDS,
    STACKED_KINDS,
    assert_grouped_product,
    check_grouped,
    random_stack,
    row_groupings,
    shared_stack,
)
from tilewright import ops

# One for each way of multiplying.
USUAL = [
    ("packed.float", "bf16"),
    ("rows.float", "f16"),
    ("packed.int8", "int8_token"),
    ("packed.e4m3", "e4m3_group"),
    ("marlin.uint4", "bf16"),
    ("packed.e2m1", "bf16"),
]
each_usual = pytest.mark.parametrize(("kind", "x_kind"), USUAL)


def stack_for(memory, kind, x_kind, *shape, **options):
    dtype = FLOAT_INPUTS.get(x_kind) if kind in FLOAT_KINDS else None
    return shared_stack(memory.on_gpu, kind, *shape, dtype=dtype, **options)


@pytest.mark.parametrize("kind", STACKED_KINDS)
def test_every_format(anywhere, kind):
    """The matrices have 1, 0, 5 and 70 rows, which take different kernels."""
    ids = torch.tensor([0, -1] + [2] * 5 + [3] * 70)[torch.randperm(77)]
    for x_kind, group_size in zip(inputs_of(kind)[::4], (64, 0), strict=False):
        stack = stack_for(anywhere, kind, x_kind, 4, 40, 192, group_size)
        check_grouped(anywhere, stack, 77, {"ids": ids}, **random_input(x_kind, 77, stack.depth))


@pytest.mark.parametrize("kind", FLOAT_KINDS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_weights_of_any_shape_take_their_own_dtype_or_f32(anywhere, kind, dtype):
    if anywhere.on_gpu and dtype is torch.float32:
        pytest.skip("a GPU takes no f32 weights")
    for channels, depth, rows in [(1, 1, 3), (37, 141, 50), (16, 1024, 9), (256, 16, 300)]:
        stack = shared_stack(anywhere.on_gpu, kind, 3, channels, depth, dtype=dtype)
        for x_dtype in {dtype, torch.float32}:
            x, ids = anywhere.sliced((rows, depth), x_dtype), random_ids(rows, 1, 3)[:, 0]
            check_grouped(anywhere, stack, rows, {"ids": ids}, x, x_dtype)


@each_device
@each_usual
def test_every_way_to_group_rows(anywhere, kind, x_kind):
    stack = stack_for(anywhere, kind, x_kind, 5, 64, 128, 64)
    for rows in (7, 150):
        for groups in row_groupings(5, rows):
            check_grouped(anywhere, stack, rows, groups, **random_input(x_kind, rows, 128, 64))


@each_device
@each_usual
@pytest.mark.parametrize("skewed", [False, True])
def test_the_routes_of_a_token_share_its_row(anywhere, kind, x_kind, skewed):
    stack = stack_for(anywhere, kind, x_kind, 5, 64, 128, 64)
    for tokens in (1, 130):
        groups = {"ids": random_ids(3, tokens, 5, skewed).T}
        options = random_input(x_kind, tokens, 128, 64) | {"row_weights": torch.randn(tokens, 3)}
        check_grouped(anywhere, stack, 3 * tokens, groups, out_dtype=torch.bfloat16, **options)


@each_usual
@pytest.mark.parametrize("rows", [6, 90])
def test_epilogues(anywhere, kind, x_kind, rows):
    stack = stack_for(anywhere, kind, x_kind, 5, 64, 128, 64)
    groups, given = {"ids": random_ids(rows, 1, 5)}, random_input(x_kind, rows, 128, 64)
    for dtype, options in [
        (torch.float32, {"activation": "gelu", "product_scale": -0.5}),
        (torch.bfloat16, {"activation": "silu", "gate": "halves"}),
        (torch.float16, {"activation": "swiglu_oai", "gate": "interleaved", "limit": 1.5}),
    ]:
        residual = anywhere.sliced((rows, 32 if "gate" in options else 64), dtype)
        options |= {"bias": anywhere.sliced((5, 64), dtype), "residual": residual}
        options |= {"row_weights": torch.randn(rows).to(dtype), "residual_scale": 0.25}
        check_grouped(anywhere, stack, rows, groups, out_dtype=dtype, **given, **options)


@each_device
@each_usual
def test_adding_to_a_slice_leaves_other_rows_and_columns_alone(anywhere, kind, x_kind):
    stack, ids = stack_for(anywhere, kind, x_kind, 5, 64, 128, 64), random_ids(40, 1, 5)[:, 0]
    wide, given = anywhere.random((40, 200), torch.bfloat16), random_input(x_kind, 40, 128, 64)
    given["x"].view(torch.uint8)[ids < 0] = 0xFF  # NaN, in each float format.
    before, out = wide.clone(), wide[:, 24:88]
    ops.grouped_linear(out, **given, **stack.arguments, ids=ids, residual=out)
    old = before[:, 24:88]
    assert_grouped_product(out, old, stack, ids, on_gpu=anywhere.on_gpu, residual=old, **given)
    old.copy_(out)
    assert_same_bits(wide, before)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gptq.uint4", {"groups": True}),
        ("marlin.uint4", {"order": True, "groups": True}),
        ("marlin.uint8", {"order": True, "zeros": None}),
        ("rows.uint4", {"zeros": torch.uint8, "offsets": torch.bfloat16}),
        ("packed.e2m1", {"scales": torch.float8_e4m3fn, "global_scale": -0.3}),
        ("packed.e4m3", {"scales": torch.float32, "channels_per_scale": 32}),
    ],
    ids=str,
)
def test_each_matrix_has_its_own_tables(anywhere, kind, options):
    stack = random_stack(kind, 3, 64, 128, 32, powers_of_two=True, **options)
    if "global_scale" in options:
        stack["global_scale"][2] *= 4
        stack.weights[2].exact *= 4
        stack.weights[2].magnitude *= 4
    for rows in (5, 80):
        groups = {"ids": torch.arange(rows) % 3}
        check_grouped(anywhere, stack, rows, groups, **random_input("bf16", rows, 128))


@pytest.mark.parametrize(("kind", "group_size"), [("packed.int8", 0), ("columns.int4", 32)])
def test_weight_sums_are_subtracted_before_the_scales_of_x(anywhere, kind, group_size):
    stack, ids = random_stack(kind, 3, 48, 128, group_size), torch.arange(50) % 3
    x, x_scales = random_input("int8_token", 50, 128).values()
    sums = 8 * torch.stack([each.exact.sum(1) for each in stack.weights]).float()
    out = anywhere.poisoned((50, 48), torch.float32)
    ops.grouped_linear(out, x, **stack.arguments, ids=ids, x_scales=x_scales, weight_sums=sums)
    options = {"on_gpu": anywhere.on_gpu, "x_scales": x_scales}
    assert_grouped_product(out, out, stack, ids, x.int() - 8, **options)


@each_device
@pytest.mark.parametrize("kind", ["rows.float", "rows.uint4", "gptq.uint8"])
def test_a_stack_may_be_a_view_with_any_step_between_matrices(anywhere, kind):
    stack, x, ids = (
        random_stack(kind, 3, 40, 96, 32),
        torch.randn(9, 96).bfloat16(),
        torch.arange(9) % 3,
    )
    for name, tensor in stack.arguments.items():
        if torch.is_tensor(tensor):
            spaced = with_margin(anywhere, tensor.transpose(0, 1), 1)
            stack.arguments[name] = spaced.transpose(0, 1)
    out = anywhere.poisoned((9, 40), torch.float32)
    ops.grouped_linear(out, x, **stack.arguments, ids=ids)
    assert_grouped_product(out, out, stack, ids, x, on_gpu=anywhere.on_gpu)


@each_device
def test_thousands_of_matrices_and_of_rows(anywhere):
    codes, x = torch.randn(3000, 8, 16).bfloat16(), torch.randn(9000, 16).bfloat16()
    ids, out = torch.randint(3000, (9000,)), anywhere.poisoned((9000, 8), torch.float32)
    ops.grouped_linear(out, x, codes, ids=ids)
    assert_rounded(out, torch.einsum("rk,rnk->rn", x.double(), codes[ids].double()), slack=1e-5)


def test_a_matrix_past_2_to_the_31_elements(cpu):
    stack, x = random_stack("rows.float", 1, 64, 64), torch.randn(5, 64).bfloat16()
    codes = untouched_memory((2**19 + 1, 64, 64), torch.bfloat16, sparse=True)
    codes[-1] = stack["codes"][0]
    out = cpu.poisoned((5, 64), torch.float32)
    ops.grouped_linear(out, x, codes, ids=torch.full((5,), 2**19, dtype=torch.int32))
    assert_grouped_product(out, out, stack, torch.zeros(5).long(), x, on_gpu=False)


@given(seed=seeds, data=st.data())
def test_any_grouped_product(anywhere, seed, data):
    torch.manual_seed(seed)
    kind, x_kind = data.draw(
        st.sampled_from([*USUAL, ("columns.float", "bf16"), ("awq.uint4", "f16")])
    )
    channels, depth, rows = (data.draw(st.integers(1, most)) for most in (50, 200, 90))
    stack = random_stack(kind, 3, 2 * channels, depth, 32, FLOAT_INPUTS.get(x_kind))
    options = random_input(x_kind, rows, stack.depth)
    options |= data.draw(st.sampled_from([{}, {"activation": "silu", "gate": "halves"}]))
    if data.draw(st.booleans()):
        options["row_weights"] = random_scales((rows,), torch.float32)
    check_grouped(anywhere, stack, rows, row_groupings(3, rows)[seed % 6], **options)


@each_usual
def test_the_same_bits_at_any_thread_count(cpu, kind, x_kind):
    stack = stack_for(cpu, kind, x_kind, 5, 256, 256, 64)
    ids, given = random_ids(60, 2, 5, skewed=True), random_input(x_kind, 60, 256, 64)

    def multiply():
        out = torch.zeros(60, 2, 256)
        ops.grouped_linear(out, **given, **stack.arguments, ids=ids)
        return out

    at_thread_counts(multiply, (1, 2, 7))


def test_a_row_of_float_weights_has_the_bits_of_linear_whatever_its_batch(cpu):
    stack, x = random_stack("packed.float", 3, 80, 200), torch.randn(70, 200).bfloat16()
    ids, out, alone = (
        random_ids(70, 1, 3, skewed=True)[:, 0].abs(),
        torch.zeros(70, 80),
        torch.zeros(80),
    )
    ops.grouped_linear(out, x, **stack.arguments, ids=ids)
    for row in range(0, 70, 7):
        ops.linear(alone, x[row], stack["codes"][ids[row]], layout="packed")
        assert_same_bits(out[row], alone)


def integers(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`ids` must be given, or else `ends` or `counts`"),
        ({"ids": integers(0, 1, 2, 3)}, "`ids` must be below 3, got 3 at index 3"),
        ({"ids": integers(0, 1)}, "`ids` must be .* for 4 rows of `out`"),
        ({"ends": integers(2, 1)}, "`ends` must ascend within 0 to 4, got 1 at index 1"),
        ({"ends": integers(2, 5)}, "`ends` must ascend within 0 to 4, got 5"),
        ({"ends": integers(1, 2, 3, 4)}, "`ends` must have at most 3 segments without `ids`"),
        ({"ends": integers(4), "ids": integers(3)}, "`ids` must be below 3"),
        ({"ends": integers(4), "counts": integers(4)}, "`counts` must be left out with `ends`"),
        ({"ends": integers(4), "starts": integers(0)}, "`starts` must come with `counts`"),
        ({"ends": integers(4), "stops_at_empty": True}, "`stops_at_empty` must come with"),
        ({"counts": integers(3, 2)}, "`counts` must .* within 4 rows, got 2 at index 1"),
        ({"counts": integers(1, 2**63 - 1)}, "`counts` must .* within 4 rows"),
        ({"counts": integers(-1)}, "`counts` must be 0 or more"),
        ({"counts": integers(1), "starts": integers(-1)}, "`starts` must be from 0 to 4"),
        ({"counts": integers(2, 2), "starts": integers(1, 0)}, "`starts` must keep the segments"),
        ({"ends": integers(4), "row_weights": torch.ones(3)}, "`row_weights` must have 4 elements"),
        ({"ends": integers(4), "bias": torch.ones(2, 8)}, "`bias` must have 3 matrices"),
        ({"ends": integers(4), "scales": torch.ones(3, 8)}, "`scales` must be left out for float"),
        ({"ends": integers(4), "format": "aqlm"}, "`format` must be"),
        ({"ends": integers(4), "x": torch.ones(2, 16)}, "`x` must have 4 rows"),
        ({"ends": integers(4), "codes": torch.ones(3, 8, 15)}, "`codes` must have shape"),
    ],
)
def test_bad_arguments(options, message):
    given = {"out": torch.zeros(4, 8), "x": torch.ones(4, 16), "codes": torch.ones(3, 8, 16)}
    with refused(f"^grouped_linear: {message}", given["out"]):
        ops.grouped_linear(**given | options)
