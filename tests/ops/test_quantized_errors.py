"""What the ops on quantised weights refuse, with their outputs untouched."""

import pytest
import torch

from harness import refused
from quantized import E4M3, fitted, usual_weight
from tilewright import ops

N, K = 64, 256


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def indices(last):
    return torch.tensor([0] * (K - 1) + [last])


INT8_X = {"x": ones(3, K, dtype=torch.int8)}

# The kind of weight, the arguments that change, and the message.
BAD_VALUES = [
    ("gptq.uint4", {"code": "uint8"}, r"`codes` must have shape \[64, 64\], got \[32, 64\]"),
    ("gptq.uint4", {"code": "e2m1"}, "`code` must be one that gptq holds, got e2m1"),
    ("gptq.uint4", {"format": "exl2"}, "`format` must be one of rows, packed"),
    ("gptq.uint4", {"codes": ones(N, 32, dtype=torch.int32).T}, "`codes` must be contiguous"),
    ("gptq.uint4", {"scales": ones(N, 2)}, r"`scales` must have shape \[any, 64\]"),
    ("gptq.uint4", {"scales": ones(0, N), "zeros": None}, "`scales` must have a group"),
    ("gptq.uint4", {"zeros": ones(3, 8, dtype=torch.int32)}, r"`zeros` must have shape \[2, 8\]"),
    ("gptq.uint4", {"offsets": ones(N)}, "`offsets` must have 2 groups"),
    ("gptq.uint4", {"group_size": 64}, "`group_size` must cut 256 inputs into 2 groups, got 64"),
    ("gptq.uint4", {"group_size": -1}, "`group_size` must be 0 or more"),
    ("gptq.uint4", {"channels_per_scale": -1}, "`channels_per_scale` must be 0 or more"),
    ("gptq.uint4", {"zero": 3}, "`zero` must be left out"),
    ("gptq.uint4", {"zeros": None, "zero": 256}, "`zero` must be from 0 to 255"),
    ("gptq.uint4", {"groups": indices(0)}, "`group_size` must be left out"),
    ("gptq.uint4", {"groups": indices(2), "group_size": 0}, "`groups` must .*got 2 at index 255"),
    ("gptq.uint4", {"groups": indices(-1), "group_size": 0}, "`groups` must .*got -1"),
    ("gptq.uint4", {"order": indices(K)}, "`order` must .*got 256 at index 255"),
    ("gptq.uint4", {"order": indices(-1)}, "`order` must .*got -1"),
    ("gptq.uint4", {"order": indices(0)[1:]}, r"`order` must have shape \[256\]"),
    ("gptq.uint4", {"table": ones(2, N, dtype=torch.half)}, "`table` must be left out"),
    ("gptq.uint4", {"global_scale": ones(2)}, "`global_scale` must have one element"),
    ("gptq.uint4", {"bias": ones(N + 1)}, r"`bias` must have shape \[64\]"),
    ("gptq.uint4", {"x_scales": ones(1)}, "`x_scales` must be left out for a float x"),
    ("rows.int8", {"zeros": ones(N, 2, dtype=torch.uint8)}, "`zeros` must be left out for int8"),
    ("rows.e4m3", {"offsets": ones(N, 2)}, "`offsets` must be left out for e4m3"),
    ("rows.int8", INT8_X | {"x_scales": ones(2)}, r"`x_scales` must have shape \[3\]"),
    ("rows.int8", INT8_X | {"x_scales": ones(3, 16)}, "groups of a multiple of 32 inputs"),
    ("rows.int8", INT8_X | {"x_scales": ones(3, 3)}, "divide x evenly, or an `x_group_size`"),
    ("rows.int8", INT8_X | {"x_scales": ones(3, 3), "x_group_size": 100}, "32 inputs, got 100"),
    ("rows.int8", INT8_X | {"x_scales": ones(1), "x_group_size": 128}, "into 1 groups, got 128"),
    ("rows.int8", INT8_X | {"x_scales": ones(3, 2), "x_group_size": 64}, "`x_group_size` must cut"),
    ("rows.int8", INT8_X | {"x_scales": ones(1), "x_group_size": -1}, "must be 0 or more"),
    ("rows.int8", INT8_X | {"x_group_size": 32}, "`x_group_size` must be left out"),
    ("rows.int8", {"scales": None, "channels_per_scale": 2}, "`channels_per_scale` must be left"),
    (
        "rows.e2m1",
        INT8_X | {"scales": None, "group_size": 0, "weight_sums": ones(N).int()},
        "`weight_sums` must be float32 for e2m1",
    ),
    ("rows.int8", INT8_X | {"x_scales": ones(3, 0)}, "`x_scales` must"),
    ("rows.int8", INT8_X | {"x_scales": ones(3, 2), "order": indices(0)}, "have one group"),
    ("rows.int8", INT8_X | {"x_zeros": ones(1).int()}, "`weight_sums` must come with `x_zeros`"),
    ("rows.int8", {"weight_sums": ones(N)}, "`weight_sums` must be left out unless"),
    ("rows.int8", INT8_X | {"weight_sums": ones(N).int()}, "`weight_sums` must be float32 for a"),
    ("rows.int8", {"format": "packed", "codes": ones(N, K + 1).byte()[:, 1:]}, "be contiguous"),
    ("marlin.uint4", {"x": ones(3, K - 8)}, "multiples of 64 channels and 16 inputs"),
    ("marlin.uint4", {"scales": ones(2, 1)}, "`scales` must have a value for each channel"),
    ("marlin_sparse.uint4", {"table": ones(8, N).short()}, r"`table` must have shape \[8, 128\]"),
    ("marlin_sparse.uint4", {"groups": indices(0), "group_size": 0}, "`groups` must be left out"),
    ("qqq.group", {"table": ones(3, N).half()}, "`table` must have groups of a multiple of 32"),
    ("qqq.group", {"scales": ones(2, N)}, "`scales` must have one group"),
    ("aqlm.2x8", {"table": ones(2, 255, 1, 8).half()}, r"`table` must have shape \[2, 256, 1, 8\]"),
    ("ggml.q4_k", {"scales": ones(N)}, "`scales` must be left out for q4_k"),
    ("ggml.q4_k", {"x": ones(3, K - 32)}, "multiples of 1 channels and 256 inputs"),
    (
        "ggml.q4_k",
        {"codes": ones(N, 145).byte()[:, 1:]},
        "`codes` must have rows at even addresses",
    ),
]
BAD_TYPES = [
    ("gptq.uint4", {"codes": ones(32, N, dtype=torch.int64)}, "`codes` must be int32"),
    ("gptq.uint4", {"scales": ones(2, N, dtype=torch.int8)}, "`scales` must be .*got int8"),
    ("gptq.uint4", {"zeros": ones(2, N)}, "`zeros` must be .*got float32"),
    ("gptq.uint4", {"order": ones(K)}, "`order` must be .*got float32"),
    ("gptq.uint4", {"x": ones(3, K).to(E4M3)}, "`x` must be a float or match the codes"),
    ("rows.e4m3", INT8_X, "`x` must be a float or match the codes"),
    ("aqlm.2x8", INT8_X, "`x` must be a float or match the codes"),
    ("aqlm.2x8", {"table": None}, "`table` must"),
    ("marlin_sparse.uint4", {"table": None}, "`table` must"),
]


@pytest.mark.parametrize(
    ("error", "kind", "change", "message"),
    [(ValueError, *each) for each in BAD_VALUES] + [(TypeError, *each) for each in BAD_TYPES],
    ids=[f"{kind}-{'-'.join(change)}" for kind, change, _ in BAD_VALUES + BAD_TYPES],
)
def test_quantized_linear(error, kind, change, message):
    assert fitted(kind, N, K) == (N, K)
    out, arguments = torch.zeros(3, N), {"x": ones(3, K)} | usual_weight(kind, N, K).arguments
    with refused(f"^quantized_linear: .*{message}", out, error=error):
        ops.quantized_linear(out, **arguments | change)


def test_an_int8_sum_that_could_overflow():
    out, x = torch.zeros(1, 1), ones(1, 65537, dtype=torch.int8)
    with refused("`x` must have at most 65536 int8 inputs", out):
        ops.quantized_linear(out, x, x)


def test_dequantize_weight():
    out, weight = torch.zeros(N, K), usual_weight("awq.uint4", N, K, 0).arguments
    with refused("^dequantize_weight: `order` must be left out", out):
        ops.dequantize_weight(out, **weight, order=indices(0))
    with refused("`groups` must .*got 1 at index 255", out):
        ops.dequantize_weight(out, **weight, groups=indices(1))
    with refused(r"`codes` must have shape \[64, 32\], got \[256, 8\]", out):
        ops.dequantize_weight(out.T, **weight)
    with refused("`out` must be contiguous", out):
        ops.dequantize_weight(out[:, ::2], **weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "packed"}, "`format` must be rows, columns, gptq, awq, wna16 or marlin"),
        ({"out_format": "awq"}, "`out_format` must be rows, packed, gptq or marlin"),
        ({"code": "q4_0"}, "`code` must not be one of ggml's"),
        ({"out": ones(N + 1, K).byte()}, r"`out` must have shape \[64, 256\]"),
        ({"out": ones(N, K // 2).byte()}, "must have shape"),
        ({"order": indices(K)}, "`order` must .*got 256"),
        ({"offsets": ones(1, N)}, "`offsets` must be left out"),
        ({"zero": 3}, "`zero` must be left out"),
        ({"global_scale": ones(1)}, "`global_scale` must be left out"),
        ({"scales": ones(1, N)}, "`scales_out` must come with `scales`"),
        ({"zeros_out": ones(2, 1, 32).byte()}, "`zeros_out` must come with `zeros`"),
        ({"scales": ones(1, N), "scales_out": ones(2, 2, 32)}, r"must have shape \[2, 1, 32\]"),
        ({"zeros": ones(1, 16).int(), "zeros_out": ones(2, 1, 32).byte()}, "must fit in uint8"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_repack_weight(change, message):
    arguments = {"out": ones(N, K).byte(), "codes": ones(K // 4, N).int()}
    arguments |= {"format": "gptq", "code": "uint8"} | change
    with refused(f"^repack_weight: .*{message}", arguments["out"]):
        ops.repack_weight(**arguments)
