"""The quantised GEMMs of `vllm_cpu`, each in its own calling convention."""

import pytest
import torch

import adapters
from harness import assert_same_bits, each_float, refused
from quantized import E4M3, random_weight, usual_weight
from quantized_products import assert_product, assert_product_of_int8_x, random_input
from tilewright import ops
from tilewright.compat import vllm_cpu as layer

M, N, K = 5, 96, 320
each_packing = pytest.mark.parametrize("is_vnni", [True, False], ids=["packed", "plain"])


def int8_handler(weight, dtype, dynamic, use_azp):
    """Also spoils what the handler was made from."""
    b, scales = weight["codes"].view(torch.int8).T.clone(), weight["scales"].clone()
    handler = layer.create_onednn_scaled_mm_handler(b, scales, dtype, dynamic, use_azp, 32)
    b.zero_()
    scales.fill_(torch.nan)
    return torch.tensor(handler)


@each_float
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("use_azp", [False, True], ids=["symmetric", "azp"])
def test_onednn_scaled_mm(cpu, dtype, dynamic, use_azp):
    for depth, channels_per_scale, bias in [(15, 0, torch.randn(37).to(dtype)), (K, 37, None)]:
        weight = random_weight("rows.int8", 37, depth, channels_per_scale=channels_per_scale)
        handler = int8_handler(weight, dtype, dynamic, use_azp)
        x, x_scales = random_input("int8_token" if dynamic else "int8_tensor", M, depth).values()
        azp = torch.randint(-300, 300, x_scales.shape).int() if use_azp else None
        # It is always passed, and counts only with a dynamic zero point.
        azp_adj = weight.exact.sum(1)[None].float() * (1 if dynamic and use_azp else torch.nan)
        c = cpu.poisoned((M, 37), dtype)
        assert layer.onednn_scaled_mm(c, x, x_scales, azp, azp_adj, bias, handler) is None
        shifted = x.int() - azp if use_azp else x
        assert_product(c, weight, shifted, x_scales, on_gpu=False, bias=bias)
        layer.release_dnnl_matmul_handler(int(handler))


@each_packing
def test_int8_scaled_mm_with_quant(anywhere, is_vnni):
    weight, x = random_weight("rows.int8", N, K), anywhere.sliced((M, K), torch.bfloat16)
    x[1] = 0
    codes, bias = weight["codes"].view(torch.int8), torch.randn(N)
    stored = layer.convert_weight_packed(codes) if is_vnni else codes
    out = layer.int8_scaled_mm_with_quant(x, stored, weight["scales"], bias, x.dtype, is_vnni)
    assert out.dtype is x.dtype
    assert_product_of_int8_x(out, weight, x, K, bias=bias)


@each_packing
def test_fp8_scaled_mm_cpu(anywhere, is_vnni):
    weight = random_weight("rows.e4m3", N, K, 128, channels_per_scale=64)
    codes = weight["codes"].view(E4M3)
    stored = layer.convert_weight_packed(codes) if is_vnni else codes
    for dtype, bias in [(torch.bfloat16, torch.randn(N)), (torch.float16, torch.randn(N).half())]:
        x = anywhere.sliced((M, K), dtype)
        out = layer.fp8_scaled_mm_cpu(x, stored, weight["scales"], [64, 128], bias, dtype, is_vnni)
        assert out.dtype is dtype
        assert_product(out, weight, x, on_gpu=anywhere.on_gpu, bias=bias)


@pytest.mark.parametrize(
    ("code", "dtype"), [("int8", torch.int8), ("e4m3", E4M3), ("e2m1", torch.uint8)], ids=str
)
def test_experts_pack_one_by_one(anywhere, code, dtype):
    experts = [random_weight(f"rows.{code}", N, K, 32, scales=torch.uint8) for _ in range(2)]
    codes, scales = (torch.stack([each[name] for each in experts]) for name in ("codes", "scales"))
    packed, packed_scales = (
        layer.convert_weight_packed(codes.view(dtype)),
        layer.convert_scale_packed(scales),
    )
    assert (packed.shape, packed.dtype) == (codes.shape, dtype)
    scales.zero_()
    for weight, *stored in zip(experts, packed, packed_scales, strict=True):
        out = torch.empty(N, K)
        ops.dequantize_weight(out, *stored, format="packed", code=code)
        assert torch.equal(out, weight.exact.float())


@pytest.mark.parametrize(("method", "format"), [(0, "awq"), (1, "gptq")])
def test_w4a8(anywhere, method, format):
    experts = [usual_weight(f"{format}.uint4", N, K, 64) for _ in range(2)]
    given = [torch.stack([each[name] for each in experts]) for name in ("codes", "zeros", "scales")]
    together = layer.convert_weight_packed_scale_zp(*given, method)
    alone = layer.convert_weight_packed_scale_zp(*(each[1] for each in given), method)
    for both, one in zip(together, alone, strict=True):
        assert_same_bits(both[1], one)
    assert alone[1].shape == alone[2].shape == (N // 32, K // 64, 32)

    x, bias = anywhere.sliced((M, K), torch.bfloat16), torch.randn(N)
    out = layer.int4_scaled_mm_cpu(x, *alone, bias)
    assert out.dtype is x.dtype
    assert_product_of_int8_x(out, experts[1], x, K, bias=bias)


@pytest.mark.parametrize("group_size", [32, 128, 256])
def test_packing_adds_at_most_5_percent(group_size):
    weight = usual_weight("gptq.uint4", 64, 256, group_size, scales=torch.float16)
    stored = [weight[name] for name in ("codes", "zeros", "scales")]
    packed = layer.convert_weight_packed_scale_zp(*stored, 1)
    assert sum(each.nbytes for each in packed) <= 1.05 * sum(each.nbytes for each in stored)


@pytest.mark.parametrize("options", [{}, {"zeros": None}, {"groups": True}], ids=str)
def test_cpu_gemm_wna16(anywhere, options):
    weight = usual_weight("wna16.uint4", N, K, 10, scales=torch.bfloat16, **options)
    x, out = (anywhere.sliced((M, width), torch.bfloat16) for width in (K, N))
    rest, bias = [weight.arguments.get(name) for name in ("scales", "zeros", "groups")], x[0, :N]
    assert layer.cpu_gemm_wna16(x, weight["codes"], out, *rest, bias, 8, "amx") is None
    assert_product(out, weight, x, on_gpu=anywhere.on_gpu, bias=bias)


def test_compiles():
    def block(x, codes, zeros, scales, handler):
        as_bytes, floats = codes.view(torch.int8).view(-1, K), scales.float()
        packed = layer.convert_weight_packed_scale_zp(codes, zeros, scales, 1)
        strips, c = x.new_empty(M, N), x.new_empty(48, 48)
        layer.cpu_gemm_wna16(x, codes.view(6, -1), strips, scales, zeros, None, None, 8, "vec")
        layer.onednn_scaled_mm(c, as_bytes, floats[0, :1], zeros[0, :1] >> 24, None, None, handler)
        int8, fp8 = layer.convert_weight_packed(as_bytes), (as_bytes & 63).view(E4M3)
        return [
            *(strips, c, layer.int4_scaled_mm_cpu(x, *packed, None)),
            layer.int8_scaled_mm_with_quant(x, int8, floats[0, :48], None, x.dtype, True),
            layer.fp8_scaled_mm_cpu(x, fp8, floats[:2, :3], [32, 128], None, x.dtype, False),
        ]

    weight, x = usual_weight("gptq.uint4", N, K, 64), torch.randn(M, K).half()
    handler = int8_handler(random_weight("rows.int8", 48, K), x.dtype, False, True)
    adapters.check_compiles(block, x, weight["codes"], weight["zeros"], weight["scales"], handler)
    layer.release_dnnl_matmul_handler(int(handler))


def test_bad_arguments():
    weight, c, one = random_weight("rows.int8", N, K), torch.zeros(M, N), torch.ones(1)
    x, b = torch.ones(M, K, dtype=torch.int8), weight["codes"].view(torch.int8)
    static, dynamic = (int8_handler(weight, c.dtype, each, True) for each in (False, True))
    create, multiply = layer.create_onednn_scaled_mm_handler, layer.onednn_scaled_mm
    for message, call in {
        "`b_scales` must have 1 or 96 elements": lambda: create(b.T, c, c.dtype, True, True, 1),
        "`azp` must be given": lambda: multiply(c, x, one, None, None, None, static),
        "`azp_adj` must come with": lambda: multiply(c, x, one, one.int(), None, None, dynamic),
        "must be of this op's kind": lambda: layer.onednn_mm(c, x, None, static),
        "`block_size` must be two positive": lambda: layer.fp8_scaled_mm_cpu(
            c, b.view(E4M3), one, [0, 128], None, c.dtype, True
        ),
        "`quant_method_4bit` must be 0 or 1": lambda: layer.convert_weight_packed_scale_zp(
            b, b, b, 2
        ),
        r"`out` must have shape \[any, any\]": lambda: layer.convert_weight_packed(b[0]),
        "`pack_factor` must be 8": lambda: layer.cpu_gemm_wna16(
            x, b, c, one, None, None, None, 4, "vec"
        ),
        "`isa_hint` must be one of": lambda: layer.cpu_gemm_wna16(
            x, b, c, one, None, None, None, 8, "sse"
        ),
    }.items():
        with refused(message, c):
            call()
    with refused("`c` must be torch.float32, got torch.float16", error=TypeError):
        multiply(c.half(), x, one, None, None, None, dynamic)
    for handler in (static, dynamic):
        layer.release_dnnl_matmul_handler(int(handler))
