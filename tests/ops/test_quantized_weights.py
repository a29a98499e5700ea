"""`dequantize_weight` and `repack_weight`."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weight_layouts as layouts
from harness import FLOATS, assert_same_bits, seeds
from quantized import (
    BITS,
    E4M3,
    KINDS,
    SCALED_KINDS,
    each_kind,
    every_code,
    every_scale,
    packed,
    random_bytes,
    random_weight,
    usual_weight,
)
from quantized_products import check_dequantized, check_rows, strided, weight_options
from tilewright import ops, runtime

SOURCES = [kind for kind in SCALED_KINDS if not re.search(r"packed|sparse|\.int4", kind)]


def assert_dequantizes_exactly(memory, weight):
    out = memory.poisoned(weight.exact.shape, torch.float32)
    ops.dequantize_weight(out, **weight.arguments)
    expected = weight.exact.float()
    assert ((out == expected) | (out.isnan() & expected.isnan())).all()


@each_kind
def test_dequantize_every_format(anywhere, kind):
    for shape, group_size in [((128, 512), 128), ((37, 141), 24)]:
        weight = usual_weight(kind, *shape, group_size).changed(anywhere.put)
        for dtype, transposed in [(torch.float32, False), (torch.float16, True)]:
            check_dequantized(anywhere, weight, dtype, transposed)
    check_dequantized(anywhere, weight, torch.bfloat16, margin=3)


@pytest.mark.parametrize("kind", SCALED_KINDS)
def test_dequantize_every_code_exactly(anywhere, kind):
    assert_dequantizes_exactly(anywhere, every_code(kind, keep_nan=True))


@pytest.mark.parametrize("kind", ["rows.e2m1", "packed.e2m1", "gptq.uint4"])
@pytest.mark.parametrize("dtype", [E4M3, torch.uint8], ids=["e4m3", "e8m0"])
def test_dequantize_every_scale_exactly(anywhere, kind, dtype):
    assert_dequantizes_exactly(anywhere, every_scale(kind, dtype))


@given(
    seed=seeds,
    data=st.data(),
    kind=st.sampled_from(SCALED_KINDS + KINDS),
    shape=st.tuples(st.integers(1, 150), st.integers(1, 300)),
    dtype=st.sampled_from(FLOATS),
    transposed=st.booleans(),
)
def test_dequantize_any_shape_stride_and_option(
    anywhere, seed, data, kind, shape, dtype, transposed
):
    torch.manual_seed(seed)
    weight = random_weight(kind, *shape, **data.draw(weight_options(kind)) | {"order": False})
    check_dequantized(anywhere, strided(anywhere, weight), dtype, transposed, margin=1)


@pytest.mark.parametrize("kind", SOURCES)
def test_repack_gives_the_exact_layout(anywhere, kind):
    format, code = kind.split(".")
    codes = random_bytes(128, 160, below=2 ** BITS[code])
    source = anywhere.put(layouts.pack_codes(format, codes, BITS[code]))
    targets = [each for each in ("rows", "gptq", "marlin") if f"{each}.{code}" in SOURCES]
    for target, order in itertools.product(targets, [None, torch.randperm(160)]):
        expected = layouts.pack_codes(
            target, codes if order is None else codes[:, order], BITS[code]
        )
        out = anywhere.poisoned(expected.shape, expected.dtype)
        ops.repack_weight(out, source, format=format, code=code, order=order, out_format=target)
        assert_same_bits(out, expected)


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind[-1] not in "23"])
def test_repack_to_packed_with_scales_and_zeros(anywhere, kind):
    # 8-bit GPTQ zeros reach 256, which a byte cannot hold.
    options = {"zeros": torch.uint8} if kind == "gptq.uint8" else {}
    for shape, group_size in [((128, 256), 0), ((128, 256), 128), ((37, 142), 24)]:
        weight = packed(strided(anywhere, usual_weight(kind, *shape, group_size, **options)))
        check_dequantized(anywhere, weight.changed(anywhere.put))


@pytest.mark.parametrize("code", ["uint4", "uint8"])
def test_rows_of_words_with_padding_as_compressed_tensors_stores_them(anywhere, code):
    codes = random_bytes(37, 101, below=2 ** BITS[code])
    weight = usual_weight(f"rows.{code}", 37, 101, 32, codes=codes)
    weight.arguments["codes"] = layouts.bit_stream(codes, BITS[code])
    in_words = packed(weight)
    in_words.arguments["codes"] = torch.empty_like(weight["codes"])
    ops.repack_weight(in_words["codes"], weight["codes"], code=code)
    for each in (weight, packed(weight), in_words):
        check_dequantized(anywhere, each.changed(anywhere.put))
        check_rows(anywhere, each, "f16", (1, 20))


def test_packed_is_alike_at_every_level(cpu):
    weight = usual_weight("awq.uint4", 72, 200, 32)
    here = packed(weight)
    runtime.set_isa("avx2")
    for name in ("codes", "scales", "zeros"):
        assert_same_bits(packed(weight)[name], here[name])
