"""The quantised `_C` ops, through the Python that vLLM wraps them in."""

import pytest
import torch
from vllm.platforms import current_platform

import quantizers
import weight_layouts as layouts
from harness import assert_same_bits
from quantizers import E4M3

current_platform.import_kernels()

from vllm import _cpu_ops, _custom_ops  # noqa: E402  (They look for the ops on import.)


def assert_product(got, x, weight, share=1e-5):
    expected = x.double() @ weight.double().T
    assert (got - expected).abs().max() <= share * expected.abs().max()


@pytest.mark.parametrize(
    ("shape", "group_shape"),
    [((1,), None), ((6,), (1, -1)), ((32,), (-1, 1)), ((3, 4), None), ((1, 2), (-1, 16))],
    ids=str,
)
def test_static_fp8_scales_for_any_block(shape, group_shape):
    x, scale = torch.randn(6, 32), torch.rand(shape) / 50
    grid = scale.view(-1, 1) if group_shape == (1, -1) else scale.view(-1, shape[-1])
    codes, _ = _custom_ops.scaled_fp8_quant(x, scale, 8, group_shape=group_shape)
    by_row = grid.repeat_interleave(6 // len(grid), 0)
    assert_same_bits(codes[:6], quantizers.codes_of(x, E4M3, by_row))


@pytest.mark.parametrize("per_token", [False, True])
def test_dynamic_fp8_scales(per_token):
    x, bound = torch.randn(6, 32), torch.tensor([2.0])
    codes, scales = _custom_ops.scaled_fp8_quant(x, None, 8, bound, per_token)
    options = {"formula": "divide", "max_amax": bound} if per_token else {}
    expected = quantizers.quantize(x, E4M3, (6, 1) if per_token else (1,), **options)
    assert_same_bits(codes[:6], expected.codes)
    assert_same_bits(scales[:6], expected.scales)


def test_int8_by_handler_and_by_packed_weight():
    x, out = torch.randn(5, 64), torch.empty(5, 48)
    codes, scales, _ = parts = quantizers.quantize(torch.randn(48, 64), torch.int8, (48,))
    weight = quantizers.dequantize(*parts)
    handler = _cpu_ops.create_onednn_scaled_mm(codes.T, scales, torch.float32, True, True)
    rounded = _cpu_ops.onednn_scaled_int8_quant(x, symmetric=False)
    sums = weight.sum(1).float().unsqueeze(0)
    _cpu_ops.onednn_scaled_mm(handler, rounded[0], out, *rounded[1:], sums, None)
    assert_product(out, quantizers.dequantize(*rounded), weight)

    packed = torch.ops._C.convert_weight_packed(codes)
    out = torch.ops._C.int8_scaled_mm_with_quant(x, packed, scales, None, torch.float32, True)
    assert_product(out, x, weight, 0.02)


def test_fp8_and_mxfp4():
    x, codes, scales = torch.randn(5, 256), torch.randn(32, 256).to(E4M3), torch.rand(1, 2)
    packed = torch.ops._C.convert_weight_packed(codes)
    out = _cpu_ops.fp8_scaled_mm_cpu(x, packed, scales, [32, 128], None, torch.float32, True)
    assert_product(out, x, quantizers.dequantize(codes, scales))

    codes, exponents = torch.randint(8, (32, 256)).byte(), torch.randint(120, 130, (32, 8)).byte()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long()]
    packed = torch.ops._C.convert_weight_packed(layouts.pack_codes("rows", codes, 4))
    scales = torch.ops._C.convert_scale_packed(exponents)
    out = torch.ops._C.mxfp4_scaled_mm_cpu(x, packed, scales, None, True)
    assert_product(out, x, values * (2 ** (exponents - 127.0)).repeat_interleave(32, 1))


def test_4_bits_with_float_and_int8_inputs():
    x, scales = torch.randn(5, 64), torch.rand(2, 32)
    codes, zeros = torch.randint(16, (32, 64)).byte(), torch.randint(16, (32, 2))
    weight = (codes - zeros.repeat_interleave(32, 1)) * scales.T.repeat_interleave(32, 1)

    def stored(format):
        return layouts.pack_codes(format, codes, 4), layouts.pack_zeros(format, zeros, 4)

    words, zero_words = stored("wna16")
    assert_product(_cpu_ops.cpu_gemm_wna16(x, words, scales, zero_words, None, 8, "vec"), x, weight)
    packed = _cpu_ops.convert_weight_packed_scale_zp(*stored("awq"), scales, 0)
    assert_product(_cpu_ops.int4_scaled_mm_cpu(x, *packed, None), x, weight, 0.02)
