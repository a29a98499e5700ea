"""The quantised GEMMs of `vllm_classic`, each in its own calling convention."""

import dataclasses

import gguf
import pytest
import torch

import adapters
import weight_layouts as layouts
from harness import assert_rounded, assert_same_bits, refused
from quantized import GGML_CODES, Weight, random_bytes, random_weight, usual_weight
from quantized_products import assert_product, assert_product_of_int8_x, random_input
from tilewright.compat import vllm_classic as layer

M, N, K = 5, 128, 256
TYPES = layer.scalar_types
EMPTY = torch.empty(0, dtype=torch.int32)
WORKSPACE = torch.zeros(32, dtype=torch.int32)

each_width = pytest.mark.parametrize("bits", [4, 8])


def halves(*leading):
    return torch.randn(*leading or (M,), K).half()


def assert_gemm(memory, out, weight, x, dtype=torch.float16, **options):
    assert (out.shape, out.dtype) == ((*x.shape[:-1], len(weight.exact)), dtype)
    assert_product(out, weight, x, on_gpu=memory.on_gpu, **options)
    assert not WORKSPACE.any()


def tensors(weight, *names):
    return [weight.arguments.get(name, EMPTY) for name in names]


def test_awq(anywhere):
    weight, x = usual_weight("awq.uint4", N, K, 64), halves()
    stored = tensors(weight, "codes", "scales", "zeros")
    assert_rounded(layer.awq_dequantize(*stored, 0, 0, 0), weight.exact.T, roundings=1)
    assert_gemm(anywhere, layer.awq_gemm(x, *stored, 8), weight, x)
    weight = usual_weight("awq.uint8", N, K, 96)  # Only `group_size` can say where these end.
    out = layer.awq_gemm(x, *tensors(weight, "codes", "scales", "zeros"), 4, group_size=96)
    assert_gemm(anywhere, out, weight, x)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(anywhere, bits):
    x, nothing = halves(), torch.empty(1, 1, device="meta")
    weight = usual_weight(f"gptq.uint{bits}", N, K, 32)
    stored = tensors(weight, "codes", "zeros", "scales")
    layer.gptq_shuffle(stored[0], nothing, bits)
    for g_idx, use_exllama in [(EMPTY, False), (nothing, True)]:
        assert_gemm(anywhere, layer.gptq_gemm(x, *stored, g_idx, use_exllama, bits), weight, x)

    g_idx = (torch.randperm(K) // 32).int()
    weight = usual_weight(f"gptq.uint{bits}", N, K, 32, groups=g_idx)
    stored, perm = tensors(weight, "codes", "zeros", "scales"), g_idx.argsort().int()
    assert_gemm(anywhere, layer.gptq_gemm(x, *stored, g_idx, False, bits), weight, x)
    assert layer.gptq_shuffle(stored[0], perm, bits) is None
    assert_gemm(anywhere, layer.gptq_gemm(x, *stored, perm, True, bits), weight, x)


@pytest.mark.parametrize("group_size", [0, 128])
def test_marlin_and_its_relatives(anywhere, group_size):
    x, sizes = halves(), (M, N, K)
    weight = usual_weight("marlin.uint4", N, K, group_size, zeros=None)
    out = layer.marlin_gemm(x, *tensors(weight, "codes", "scales"), WORKSPACE, *sizes)
    assert_gemm(anywhere, out, weight, x)

    for bits, kind in [(4, TYPES.uint4b8), (8, TYPES.uint8b128)]:
        weight = usual_weight(f"marlin_sparse.uint{bits}", N, K, group_size)
        stored = tensors(weight, "codes", "table", "scales")
        out = layer.gptq_marlin_24_gemm(x, *stored, WORKSPACE, kind, *sizes)
        assert_gemm(anywhere, out, weight, x)

    weight = usual_weight("marlin.e4m3", N, K, 0)
    out = layer.fp8_marlin_gemm(x, *tensors(weight, "codes", "scales"), WORKSPACE, 8, *sizes)
    assert_gemm(anywhere, out, weight, x)

    weight = random_weight("qqq.group" if group_size else "qqq.channel", N, K)
    given = random_input("int8_token", M, K)
    stored = (weight["codes"], given["x_scales"], *tensors(weight, "scales", "table"))
    assert_gemm(
        anywhere, layer.marlin_qqq_gemm(given["x"], *stored, WORKSPACE, *sizes), weight, **given
    )


@each_width
@pytest.mark.parametrize("case", ["plain", "zeros", "act_order", "shard"])
def test_gptq_marlin_gemm(anywhere, bits, case):
    has_zp, x = case == "zeros", halves().bfloat16()
    options = {"scales": torch.bfloat16, "zeros": torch.int32 if has_zp else None}
    if case in ("act_order", "shard"):  # A shard has ragged groups, and the scales of the whole.
        g_idx = torch.arange(K) // 32 if case == "act_order" else torch.randint(8, (K,)).sort()[0]
        options |= {"groups": g_idx.int(), "order": True}
    weight = random_weight(f"marlin.uint{bits}", N, K, 32, **options)
    kind = layer.ScalarType.uint(bits, None if has_zp else 2 ** (bits - 1))
    stored = tensors(weight, "codes", "scales", "zeros", "groups", "order")
    out = layer.gptq_marlin_gemm(x, *stored, WORKSPACE, kind, M, N, K, case != "shard", has_zp)
    assert_gemm(anywhere, out, weight, x, torch.bfloat16)


@each_width
def test_marlin_repacks(anywhere, bits):
    codes, perms = random_bytes(2, N, K, below=2**bits), torch.rand(2, K).argsort().int()

    def stored(format, experts):
        return torch.stack([layouts.pack_codes(format, each, bits) for each in experts])

    gptq, awq, plain = (stored(format, codes) for format in ("gptq", "awq", "marlin"))
    permuted = stored("marlin", [each[:, perm] for each, perm in zip(codes, perms, strict=True)])
    sizes = (K, N, bits)
    assert_same_bits(layer.gptq_marlin_repack(gptq[1], EMPTY, *sizes), plain[1])
    assert_same_bits(layer.gptq_marlin_repack(gptq[1], perms[1], *sizes), permuted[1])
    assert_same_bits(layer.awq_marlin_repack(awq[1], *sizes), plain[1])
    assert_same_bits(layer.gptq_marlin_moe_repack(gptq, perms[:, :0], *sizes), plain)
    assert_same_bits(layer.gptq_marlin_moe_repack(gptq, perms, *sizes), permuted)
    assert_same_bits(layer.awq_marlin_moe_repack(awq, perms, *sizes), plain)


@pytest.mark.parametrize("name", ["uint4", "uint8", "uint4b8", "uint8b128"])
def test_machete(anywhere, name):
    kind, x, c = getattr(TYPES, name), halves(), torch.randn(M, N).half()
    assert (str(kind), kind.max() - kind.min()) == (name, 2**kind.size_bits - 1)
    gptq, zeros = f"gptq.uint{kind.size_bits}", kind.bias

    weight = usual_weight(gptq, N, K, 96, zeros=zeros, offsets=torch.float16)
    b_q = layer.machete_prepack_B(weight["codes"].T.contiguous().T, kind)
    assert (b_q.shape, b_q.dtype, b_q.is_contiguous()) == (weight["codes"].shape, torch.int32, True)
    assert_same_bits(layer.machete_prepack_B(weight["codes"], kind), b_q)
    arguments = (x, b_q, kind, weight["scales"], weight["offsets"], 96)
    for schedule in layer.machete_supported_schedules(kind):
        out = layer.machete_gemm(*arguments, c, 0.5, -2.0, schedule)
        assert_gemm(anywhere, out, weight, x, product_scale=0.5, residual=c, residual_scale=-2.0)
    assert_gemm(anywhere, layer.machete_gemm(*arguments, c.fill_(torch.nan)), weight, x)

    for scales in (None, torch.float16):
        weight = random_weight(gptq, N, K, zeros=zeros, scales=scales)
        b_q = layer.machete_prepack_B(weight["codes"], kind)
        out = layer.machete_gemm(x, b_q, kind, weight.arguments.get("scales"))
        assert_gemm(anywhere, out, weight, x)


@pytest.mark.parametrize("code", ["int8", "e4m3"])
def test_cutlass_scaled_mm(anywhere, code):
    bias = torch.randn(N).bfloat16()
    for scaling, channels in [("token", 0), ("tensor", N)]:
        weight = random_weight(f"rows.{code}", N, K, channels_per_scale=channels)
        x, x_scales = random_input(f"{code}_{scaling}", M, K).values()
        out = layer.cutlass_scaled_mm(
            x, weight["codes"].view(x.dtype).T, x_scales, weight["scales"].T, bias.dtype, bias
        )
        assert_gemm(anywhere, out, weight, x, bias.dtype, x_scales=x_scales, bias=bias)
    assert [layer.cutlass_scaled_mm_supports_fp8(each) for each in (80, 89)] == [False, True]


def test_cutlass_scaled_mm_azp(anywhere):
    weight, bias = random_weight("rows.int8", N, K), torch.randn(N).half()
    x, x_scales = random_input("int8_token", M, K).values()
    b = weight["codes"].view(torch.int8).T
    sums, azp = b.sum(0, keepdim=True).int(), torch.randint(-200, 200, (M, 1)).int()
    for zeros, adjustments in [(azp, (sums, azp)), (azp[0], (sums, azp[0])), (7, (7 * sums, None))]:
        out = layer.cutlass_scaled_mm_azp(
            x, b, x_scales, weight["scales"], bias.dtype, *adjustments, bias
        )
        assert_gemm(anywhere, out, weight, x.int() - zeros, x_scales=x_scales, bias=bias)


@pytest.mark.parametrize("group_size", [-1, 96])
def test_linear_w8a16(anywhere, group_size):
    weight, x = usual_weight("columns.int8", N, K, max(group_size, 0)), halves(2, 3)
    codes, scales = weight["codes"], weight["scales"]
    assert_gemm(anywhere, layer.linear_w8a16(x, codes, scales, group_size, "NN"), weight, x)
    assert_gemm(
        anywhere, layer.linear_w8a16(x, codes.T.contiguous(), scales, group_size), weight, x
    )


@pytest.mark.parametrize("kind", ["aqlm.1x16", "aqlm.2x8"])
def test_aqlm(anywhere, kind):
    sizes, x, bias = [40, 7, 17], halves(2, 3), torch.randn(64).half()
    parts = [random_weight(kind, size, K) for size in sizes]
    codes, table, scales = (
        torch.cat([each[name] for each in parts]) for name in ("codes", "table", "scales")
    )
    exact, magnitude = (
        torch.cat([getattr(each, name) for each in parts]) for name in ("exact", "magnitude")
    )
    out = layer.aqlm_gemm(x, codes, table, scales.view(-1, 1, 1, 1), sizes, bias)
    assert_gemm(anywhere, out, Weight({}, exact, magnitude, True), x, bias=bias)
    assert_rounded(layer.aqlm_dequant(codes, table, sizes), exact / scales, slack=1e-6)


def check_ggml(code, device):
    weight, x = random_weight(f"ggml.{code}", 24, K), halves()
    blocks, ggml_type = weight["codes"].to(device), int(gguf.GGMLQuantizationType[code.upper()])
    dequantized = layer.ggml_dequantize(blocks, ggml_type, 24, K)
    assert dequantized.dtype is torch.float16
    assert_rounded(dequantized, weight.exact, slack=3e-7 * weight.magnitude.to(device))
    for function, rows in [(layer.ggml_mul_mat_vec_a8, x[:1]), (layer.ggml_mul_mat_a8, x)]:
        out = function(blocks, rows.to(device), ggml_type, 24).cpu()
        assert out.dtype is torch.float16
        if device == "cpu":
            assert_product_of_int8_x(out, weight, rows, 32)
        else:
            assert_product(out, weight, rows, on_gpu=True)


@pytest.mark.parametrize("code", GGML_CODES)
def test_ggml(code):
    check_ggml(code, "cpu")


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("code", GGML_CODES)
def test_ggml_on_a_gpu(code):
    check_ggml(code, "cuda")


def test_compiles():
    def block(x, codes, zeros, scales, perm, blocks):
        shuffled, sizes = codes.clone(), (M, N, K)
        layer.gptq_shuffle(shuffled, perm, 4)
        marlin, b_q = (
            layer.gptq_marlin_repack(codes, perm, K, N, 4),
            layer.machete_prepack_B(codes, TYPES.uint4),
        )
        empty, bytes_ = perm[:0], codes.view(torch.int8).view(-1, K)
        return [
            layer.gptq_gemm(x, shuffled, zeros, scales, perm, True, 4),
            layer.awq_gemm(x, codes.view(K, -1), scales, zeros, 8),
            layer.awq_dequantize(codes.view(K, -1), scales, zeros, 0, 0, 0),
            layer.gptq_marlin_gemm(
                x, marlin, scales, empty, perm, perm, empty, TYPES.uint4b8, *sizes, True
            ),
            layer.machete_gemm(x, b_q, TYPES.uint4, scales, scales, 128, alpha=0.5),
            layer.linear_w8a16(x, bytes_, scales[:, :64], 128),
            layer.cutlass_scaled_mm(
                bytes_, bytes_.t(), scales[0, :1].float(), scales[0, :64], x.dtype
            ),
            layer.aqlm_gemm(
                x,
                bytes_.view(-1, 32, 2),
                x.repeat(7, 1)[:32].view(4, 256, 1, 8),
                scales,
                [200, 56],
                None,
            ),
            layer.ggml_mul_mat_a8(blocks, x, 12, 24),
        ]

    stored = tensors(
        usual_weight("gptq.uint4", N, K, order=True), "codes", "zeros", "scales", "order"
    )
    adapters.check_compiles(block, halves(), *stored, random_weight("ggml.q4_k", 24, K)["codes"])


def test_bad_arguments():
    x, sizes, perm = halves(), (M, N, K), torch.arange(K)
    codes, scales, zeros = tensors(usual_weight("marlin.uint4", N, K), "codes", "scales", "zeros")
    gptq = codes.view(-1, N)

    def marlin(zeros=EMPTY, g_idx=EMPTY, kind=TYPES.uint4b8, sizes=sizes, has_zp=False):
        layer.gptq_marlin_gemm(
            x, codes, scales, zeros, g_idx, EMPTY, WORKSPACE, kind, *sizes, True, has_zp
        )

    books, picks = torch.ones(2, 256, 1, 8).half(), torch.ones(4, 32, 2, dtype=torch.int8)
    for message, call in {
        r"`a` must have shape \[6, 256\]": lambda: marlin(sizes=(M + 1, N, K)),
        r"`codes` must have shape \[16, 128\]": lambda: marlin(sizes=(M, 64, K)),
        "`b_zeros` must be empty exactly if": lambda: marlin(zeros),
        "must have no bias with zero points, got uint4b8": lambda: marlin(zeros, has_zp=True),
        "`g_idx` must have the shape of `perm`": lambda: marlin(g_idx=perm),
        "of 4 or 8 bits, got uint3": lambda: marlin(
            kind=dataclasses.replace(TYPES.uint4, size_bits=3)
        ),
        "`num_bits` must be 8": lambda: layer.fp8_marlin_gemm(
            x, codes, scales, WORKSPACE, 4, *sizes
        ),
        "must hold 260 by 128 codes": lambda: layer.gptq_marlin_repack(gptq, EMPTY, K + 4, N, 4),
        "`perm` must be empty or have 256": lambda: layer.gptq_marlin_repack(
            gptq, perm[1:], K, N, 4
        ),
        "`bit` must be one of 2, 3, 4, 8, got 5": lambda: layer.gptq_shuffle(gptq, perm, 5),
        "`order` must .*got 256": lambda: layer.gptq_shuffle(gptq, perm + 1, 4),
        "`pack_factor` must be 4 or 8": lambda: layer.awq_gemm(x, codes, scales, zeros, 16),
        "`schedule` must be None or": lambda: layer.machete_gemm(x, gptq, TYPES.uint4, schedule=""),
        "`c` must come with a `beta`": lambda: layer.machete_gemm(x, gptq, TYPES.uint4, beta=1.0),
        "`group_size` must cut": lambda: layer.machete_gemm(x, gptq, TYPES.uint4, scales),
        "`format` must be TN or NN": lambda: layer.linear_w8a16(x, codes, scales, -1, "NT"),
        "`quant_type` must be one of 2, 3, 6": lambda: layer.ggml_mul_mat_a8(codes, x, 9, N),
        "must add up to 4": lambda: layer.aqlm_dequant(picks, books, [3]),
        "`codebooks` must have 2 for each": lambda: layer.aqlm_dequant(picks, books, [3, 1]),
    }.items():
        with refused(message, codes):
            call()
