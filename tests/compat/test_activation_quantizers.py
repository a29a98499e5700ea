"""The quantisers of both generations of vLLM, each against its own formulas in f32."""

import pytest
import torch

import adapters
import references
from harness import assert_same_bits, each_float, refused
from tilewright.compat import vllm_classic, vllm_cpu

E4M3 = torch.float8_e4m3fn


def near_ties(memory, dtype, largest=127):
    """Rows of halves of their own step, so that a different formula gives different codes."""
    steps = torch.cat((torch.arange(-largest, largest) + 0.5, torch.tensor([largest])))
    x = steps * (torch.rand(24, 1) + 0.5)
    return memory.sliced(x.shape, dtype).copy_(x)


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def over(numerator, denominator):
    """A true division: PyTorch may multiply by a number's reciprocal."""
    return torch.as_tensor(numerator).float() / torch.as_tensor(denominator).float().reshape(-1, 1)


@each_float
def test_scaled_fp8_quant(anywhere, dtype):
    x = near_ties(anywhere, dtype, 448)
    x[3] = 0
    wide, amax = x.float(), x.float().abs().amax(1, keepdim=True)

    given = torch.tensor([0.7])
    codes, scale = vllm_classic.scaled_fp8_quant(x, given, num_token_padding=3)
    assert scale is given
    assert_same_bits(codes, references.to_fp8(wide * over(1, given), E4M3))

    codes, scale = vllm_classic.scaled_fp8_quant(x, num_token_padding=30, scale_ub=given)
    assert codes.shape == (30, x.shape[1])
    assert_same_bits(scale, over(amax.max(), 448).view(1))
    assert_same_bits(codes[:24], references.to_fp8(wide * over(1, scale), E4M3))

    codes, scale = vllm_classic.scaled_fp8_quant(x, None, 30, torch.tensor([500.0]), True)
    assert scale.shape == (30, 1)
    assert_same_bits(scale[:24], over(amax.clamp(max=500), 448).clamp(min=1 / (448 * 512)))
    assert_same_bits(codes[:24], references.to_fp8(wide, E4M3, scale[:24]))


@pytest.mark.parametrize("rows", [0, 2])
def test_scaled_fp8_quant_of_nothing_but_zeros(anywhere, rows):
    codes, scale = vllm_classic.scaled_fp8_quant(torch.zeros(rows, 5))
    assert scale.tolist() == [0]
    assert not codes.view(torch.uint8).any()


@each_float
def test_scaled_int8_quant(anywhere, dtype):
    x = near_ties(anywhere, dtype)
    wide, batched = x.float(), x.unflatten(0, (2, 12))

    given, azp = torch.tensor([1.0]), torch.tensor([-7], dtype=torch.int32)
    codes, scale, zero = vllm_classic.scaled_int8_quant(x, given, azp, symmetric=False)
    assert scale is given
    assert zero is azp
    assert_same_bits(codes, to_int8(wide.round() - 7))

    codes, scale, zero = vllm_classic.scaled_int8_quant(batched)
    amax = wide.abs().amax(1, keepdim=True)
    assert zero is None
    assert_same_bits(scale, over(amax, 127))
    assert_same_bits(codes, to_int8(wide * over(127, amax)).view(batched.shape))

    codes, scale, zero = vllm_classic.scaled_int8_quant(x, symmetric=False)
    low, high = wide.aminmax(dim=1, keepdim=True)
    assert_same_bits(scale, over(high - low, 255))
    assert_same_bits(zero, (-128 - low / scale).round().int())
    assert_same_bits(codes, to_int8((wide / scale).round() + zero))


def test_scaled_int8_quant_of_zero_and_constant_rows(anywhere):
    x = torch.tensor([[0.0] * 3, [510.0] * 3])
    codes, scale, zero = vllm_classic.scaled_int8_quant(x, symmetric=False)
    assert (scale.tolist(), zero.tolist()) == ([[0], [2]], [[-128], [-128]])
    assert codes.tolist() == [[-128] * 3, [127] * 3]
    codes, scale, _ = vllm_classic.scaled_int8_quant(x[:1])
    assert (codes.tolist(), scale.tolist()) == ([[0] * 3], [[0]])


@each_float
@pytest.mark.parametrize(
    ("kv_dtype", "kind"),
    [("auto", E4M3), ("fp8", E4M3), ("fp8_e4m3", E4M3), ("fp8_e5m2", torch.float8_e5m2)],
)
def test_convert_fp8_there_and_back(anywhere, dtype, kv_dtype, kind):
    both = anywhere.random((3, 2, 4, 5, 8), dtype, scale=60)
    for x in (both, both[:, 1]):
        cache, back = anywhere.poisoned(x.shape, torch.uint8), anywhere.poisoned(x.shape, dtype)
        assert vllm_classic.convert_fp8(cache, x, 0.3, kv_dtype) is None
        assert_same_bits(cache, references.to_fp8(x, kind, torch.full(x.shape, 0.3)))
        vllm_classic.convert_fp8(back, cache, 0.3, kv_dtype)
        assert_same_bits(back, (cache.view(kind).float() * 0.3).to(dtype))


def test_permute_cols(anywhere):
    a, perm = anywhere.sliced((5, 70), torch.float16), torch.randperm(70).int()
    assert_same_bits(vllm_classic.permute_cols(a, perm), a[:, perm])


@each_float
@pytest.mark.parametrize("asymmetric", [False, True])
def test_the_cpu_layers_int8_quantizers(cpu, dtype, asymmetric):
    x = near_ties(cpu, dtype)
    wide, out = x.float(), cpu.poisoned((2, 12, x.shape[1]), torch.int8)

    scale, azp = torch.tensor([0.9]), torch.tensor([131], dtype=torch.int32) if asymmetric else None
    assert vllm_cpu.static_scaled_int8_quant(out, x, scale, azp) is None
    assert_same_bits(out.view(x.shape), to_int8(wide * over(1, scale) + 131 * asymmetric))

    scale = cpu.poisoned((24, 1), torch.float32)
    azp = cpu.poisoned((24, 1), torch.int32) if asymmetric else None
    assert vllm_cpu.dynamic_scaled_int8_quant(out, x, scale, azp) is None
    low, high = wide.aminmax(dim=1, keepdim=True)
    zero = 0
    if asymmetric:
        assert_same_bits(scale, over(high - low, 255))
        assert_same_bits(azp, zero := (-128 - low / scale).round().int())
    else:
        assert_same_bits(scale, over(torch.maximum(-low, high), 127))
    assert_same_bits(out.view(x.shape), to_int8(wide * over(1, scale) + zero))


@pytest.mark.parametrize("kind", ["static", "dynamic", "dynamic_per_token"])
def test_the_fp8_placeholders_point_to_the_real_op(kind):
    with refused(r"tilewright\.ops\.quantize", error=NotImplementedError):
        getattr(vllm_cpu, f"{kind}_scaled_fp8_quant")()


def test_compiles():
    def block(x, perm):
        codes, scale, zero = vllm_classic.scaled_int8_quant(x, symmetric=False)
        vllm_cpu.dynamic_scaled_int8_quant(codes, vllm_classic.permute_cols(x, perm), scale, zero)
        return [codes, scale, zero, *vllm_classic.scaled_fp8_quant(x)]

    adapters.check_compiles(block, torch.randn(3, 16), torch.randperm(16))


def test_bad_arguments():
    x, out, one = torch.randn(2, 4), torch.zeros(2, 4, dtype=torch.int8), torch.ones(1)
    with refused(r"`scale` must have one element, got shape \[2\]"):
        vllm_classic.scaled_fp8_quant(x, torch.ones(2))
    with refused(r"`input` must have 2 dimensions, got shape \[4\]"):
        vllm_classic.scaled_fp8_quant(x[0])
    with refused("`azp` must be given exactly when .*, got none"):
        vllm_classic.scaled_int8_quant(x, one, symmetric=False)
    with refused("`kv_dtype` must be one of auto, .*, got 'int8'"):
        vllm_classic.convert_fp8(out, x, kv_dtype="int8")
    with refused("`output` or `input` must be uint8", out, error=TypeError):
        vllm_classic.convert_fp8(out, x)
    with refused(r"`scale` must have 2 elements, got shape \[1\]", out, one):
        vllm_cpu.dynamic_scaled_int8_quant(out, x, one, None)
    with refused(r"`out` must have 8 elements, got shape \[4\]", out):
        vllm_cpu.static_scaled_int8_quant(out[0], x, one, None)
