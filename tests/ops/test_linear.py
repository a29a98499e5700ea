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
from tilewright import ops, runtime

each_layout = pytest.mark.parametrize("layout", ["packed", "rows"])

# Rows, channels and depth on both sides of each tile, block and round size.
SHAPES = [(m, 80, 96) for m in (1, 2, 3, 4, 5, 6, 7, 12, 13, 15, 16, 17, 31, 32, 33, 49, 257)]
SHAPES += [(5, n, 64) for n in (1, 15, 16, 17, 48, 63, 112, 129, 255, 257, 600)]
SHAPES += [(m, 40, k) for m in (1, 20) for k in (0, 1, 2, 15, 30, 33, 34, 514, 2736, 7393)]
SHAPES += [(1030, 70, 40), (300, 300, 1100)]


def packed(memory, weight):
    out = memory.poisoned(weight.shape, weight.dtype)
    ops.pack_weight(out, weight)
    return out


def run(memory, x, weight, layout, out_dtype=None, **options):
    width = len(weight) // (1 if options.get("gate", "none") == "none" else 2)
    out = memory.poisoned((*x.shape[:-1], width), out_dtype or x.dtype)
    stored = packed(memory, weight) if layout == "packed" else weight
    ops.linear(out, x, stored, layout=layout, **options)
    return out


def check(memory, x, weight, layout, out_dtype=None, **options):
    out = run(memory, x, weight, layout, out_dtype, **options)
    # Summing in f32 errs in proportion to the terms, and a gate multiplies that by its partner.
    terms = (references.exact(x).abs() @ references.exact(weight).abs().T).amax(-1, keepdim=True)
    gain = 1 if options.get("gate", "none") == "none" else 2 * terms + 8
    assert_rounded(out, references.linear(x, weight, **options), slack=4e-7 * (terms + 4) * gain)


@each_float
@each_layout
def test_shapes_around_every_threshold(anywhere, dtype, layout):
    for m, n, k in SHAPES:
        check(anywhere, anywhere.random((m, k), dtype), anywhere.random((n, k), dtype, 0.1), layout)


@each_layout
@pytest.mark.parametrize("gate", ["halves", "interleaved"])
def test_gates_whether_or_not_they_split_at_a_panel(anywhere, layout, gate):
    for m in (1, 40):
        for width in (1, 8, 16, 23, 64, 129, 500):
            x, weight = (
                anywhere.random((rows, 70), torch.bfloat16, 0.3) for rows in (m, 2 * width)
            )
            bias = anywhere.random((2 * width,), torch.float32)
            check(anywhere, x, weight, layout, bias=bias, activation="silu", gate=gate)


@given(
    seed=seeds,
    dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 4),
    leading=st.lists(st.integers(0, 9), max_size=2),
    width=st.integers(1, 150),
    depth=st.integers(1, 200),
    layout=st.sampled_from(["packed", "rows"]),
    form=st.sampled_from(
        [
            ("identity", "none"),
            ("gelu", "none"),
            ("gelu_tanh", "halves"),
            ("swiglu_oai", "interleaved"),
            ("identity", "halves"),
        ]
    ),
    extras=st.sets(st.sampled_from(["bias", "residual"])),
)
def test_any_shape_stride_and_epilogue(
    anywhere, seed, dtypes, leading, width, depth, layout, form, extras
):
    torch.manual_seed(seed)
    dtype, out_dtype, bias_dtype, residual_dtype = dtypes
    channels = width if form[1] == "none" else 2 * width
    check(
        anywhere,
        anywhere.sliced((*leading, depth), dtype),
        anywhere.sliced((channels, depth), dtype).mul_(0.125),
        layout,
        out_dtype,
        bias=anywhere.random((channels,), bias_dtype) if "bias" in extras else None,
        residual=anywhere.sliced((*leading, width), residual_dtype)
        if "residual" in extras
        else None,
        activation=form[0],
        gate=form[1],
    )


@each_float
@pytest.mark.parametrize("rows", [1, 9, 300])
def test_a_bias_or_residual_is_added_before_the_only_rounding(anywhere, dtype, rows):
    x, weight = anywhere.random((rows, 256), dtype), anywhere.random((128, 256), dtype)
    check(anywhere, x, weight, "rows", bias=anywhere.random((128,), dtype, 16))
    for out_dtype in (dtype, torch.float32):
        residual = anywhere.random((rows, 128), out_dtype, 16)
        check(anywhere, x, weight, "rows", out_dtype, residual=residual)


def test_adds_to_its_output_in_place(anywhere):
    x, weight, out = (
        anywhere.random(shape, torch.bfloat16) for shape in [(9, 64), (48, 64), (9, 48)]
    )
    expected = references.linear(x, weight, residual=out)
    ops.linear(out, x, weight, residual=out)
    assert_rounded(out, expected, slack=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_operands_are_not_rounded_to_bf16(anywhere, dtype):
    x = torch.full((1, 32), 1 + 2**-10, dtype=dtype)
    out = run(anywhere, x, x.expand(16, 32).contiguous(), "packed", torch.float32)
    assert_rounded(out, torch.full((1, 16), 32 * (1 + 2**-10) ** 2), roundings=16)


def test_f16_sums_may_pass_65504_on_the_way(anywhere):
    x = torch.tensor([[300.0, 300.0, -300.0, -299.0]], dtype=torch.float16)
    assert (run(anywhere, x, torch.full((16, 4), 300.0, dtype=x.dtype), "packed") == 300).all()


@each_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_every_finite_16_bit_weight_is_read_exactly(anywhere, dtype, layout):
    codes = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 32)
    weight = codes.nan_to_num(0, 0, 0)
    out = run(anywhere, torch.eye(32, dtype=dtype), weight, layout, torch.float32)
    assert_rounded(out, weight.T, roundings=0)


def test_tensor_parallel_shards_make_up_the_whole(cpu):
    x, weight = torch.randn(3, 2 * 7392).bfloat16(), torch.randn(40, 2 * 7392).bfloat16()
    shards = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
    total = sum(run(cpu, *shard, "packed", torch.float32) for shard in shards)
    assert_rounded(total, references.linear(x, weight), slack=4e-3)

    x, weight = x[:, :64], torch.randn(2 * 2736, 64).bfloat16()
    columns = [run(cpu, x, shard, "packed") for shard in weight.chunk(2)]
    assert_same_bits(torch.cat(columns, 1), run(cpu, x, weight, "packed"))


def test_a_nan_row_stays_in_its_row(anywhere):
    x, weight = torch.randn(20, 50).bfloat16(), torch.randn(40, 50).bfloat16()
    x[7] = torch.nan
    assert run(anywhere, x, weight, "packed").isnan().any(1).nonzero().tolist() == [[7]]


@each_float
def test_same_bits_at_any_thread_count_in_any_batch_and_layout(cpu, dtype):
    x, weight = torch.randn(70, 1500).to(dtype), torch.randn(210, 1500).to(dtype)
    options = {"out_dtype": torch.float32, "activation": "silu", "gate": "halves"}
    whole = at_thread_counts(lambda: run(cpu, x, weight, "packed", **options))
    assert_same_bits(run(cpu, x, weight, "rows", **options), whole)
    for rows in (slice(69, 70), slice(3, 7), slice(10, 26)):
        part = at_thread_counts(lambda rows=rows: run(cpu, x[rows], weight, "packed", **options))
        assert_same_bits(part, whole[rows])


@each_float
def test_packing_permutes_and_gathering_undoes_it(anywhere, dtype):
    for n, k in [(1, 1), (16, 2), (37, 50), (48, 33), (100, 576)]:
        weight = anywhere.sliced((n, k), dtype)
        stored = packed(anywhere, weight)
        assert_same_bits(stored.flatten().sort().values, weight.flatten().sort().values)
        indices = torch.randint(-1, n, (3, 40))
        out = anywhere.poisoned((3, 40, k), dtype)
        ops.gather_packed_rows(out, stored, indices)
        assert_same_bits(out, weight[indices].masked_fill(indices[..., None] < 0, 0))


def test_experts_pack_one_by_one_and_alike_at_every_level(cpu):
    weights = cpu.random((3, 40, 34), torch.bfloat16)
    together = packed(cpu, weights)
    runtime.set_isa("avx2")
    assert_same_bits(together, torch.stack([packed(cpu, weight) for weight in weights]))


def test_bad_arguments():
    x, weight, out = torch.randn(2, 8), torch.randn(16, 8), torch.zeros(2, 16)
    with refused(r"linear: `weight` must have shape \[any, 8\], got \[8, 16\]", out):
        ops.linear(out, x, weight.T)
    with refused("`weight` must be float32, got bfloat16", out, error=TypeError):
        ops.linear(out, x, weight.bfloat16())
    with refused("`weight` must be contiguous in its last 2 dimensions", out):
        ops.linear(out, x, torch.randn(16, 9)[:, :8], layout="packed")
    with refused(r"`out` must have shape \[2, 8\], got \[2, 16\]", out):
        ops.linear(out, x, weight, gate="halves")
    with refused("`out` must not overlap `x`", out):
        ops.linear(out, out[:, :8], weight)
    with refused("`packed` must not overlap `weight`", weight):
        ops.pack_weight(weight, weight)
    with refused("gather_packed_rows: `indices` must be below 16, got 16 at index 1", x):
        ops.gather_packed_rows(x, weight, torch.tensor([0, 16]))
