"""Weights from compressed-tensors' own packer, and vLLM's own `ScalarType`."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from vllm.scalar_type import scalar_types

from harness import assert_rounded, assert_same_bits, refused
from quantized import Weight, packed
from quantized_products import check
from tilewright import ops
from tilewright.compat import vllm_classic

N, K = 37, 384


def compressed(format, **options):
    """A random layer's checkpoint, and the values that the quantiser chose for it."""
    args, weight = QuantizationArgs(**options), torch.randn(N, K) + 0.3
    groups = weight.view(N, -1, args.group_size or K)
    factor = generate_gparam(weight.min(), weight.max()) if format.startswith("nvfp4") else None
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args, factor)
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    state |= {} if factor is None else {"weight_global_scale": factor}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    checkpoint = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
    return checkpoint, fake_quantize(weight, scales, zeros, args, global_scale=factor).double()


def check_checkpoint(memory, checkpoint, exact, **arguments):
    arguments |= {"codes": checkpoint["weight_packed"], "scales": checkpoint["weight_scale"]}
    weight = Weight(arguments | {"format": "rows"}, exact, exact.abs(), may_round=True)
    for each in (weight, packed(weight)):
        out = memory.poisoned((N, K), torch.float32)
        ops.dequantize_weight(out, **each.arguments)
        assert_rounded(out, exact, roundings=6)
        check(memory, each, torch.randn(3, K))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [None, 128])
def test_pack_quantized(cpu, bits, symmetric, group_size):
    strategy = "group" if group_size else "channel"
    options = {"symmetric": symmetric, "strategy": strategy, "group_size": group_size}
    checkpoint, exact = compressed("pack-quantized", num_bits=bits, **options)
    given = {} if symmetric else {"zeros": checkpoint["weight_zero_point"]}
    check_checkpoint(
        cpu, checkpoint, exact, code=f"uint{bits}", group_size=group_size or K, **given
    )


def test_nvfp4(cpu):
    options = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    checkpoint, exact = compressed("nvfp4-pack-quantized", num_bits=4, type="float", **options)
    factor = 1 / checkpoint["weight_global_scale"]  # The checkpoint has what to divide by.
    check_checkpoint(cpu, checkpoint, exact, code="e2m1", group_size=16, global_scale=factor)


def test_mxfp4(cpu):
    options = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
    checkpoint, exact = compressed("mxfp4-pack-quantized", num_bits=4, type="float", **options)
    check_checkpoint(cpu, checkpoint, exact, code="e2m1", group_size=32)


@pytest.mark.parametrize("name", ["uint4", "uint8", "uint4b8", "uint8b128"])
def test_either_scalar_type_serves(name):
    ours, theirs = (getattr(each, name) for each in (vllm_classic.scalar_types, scalar_types))
    assert (str(ours), ours.min(), ours.max()) == (str(theirs), theirs.min(), theirs.max())
    x, words = torch.randn(3, 64), torch.randint(2**31, (2 * ours.size_bits, N), dtype=torch.int32)
    assert_same_bits(
        *(
            vllm_classic.machete_gemm(x, vllm_classic.machete_prepack_B(words, kind), kind)
            for kind in (ours, theirs)
        )
    )


@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn", "float8_e8m0fnu"])
def test_other_scalar_types_are_refused(name):
    with refused("`b_type` must be unsigned, of 4 or 8 bits"):
        vllm_classic.machete_supported_schedules(getattr(scalar_types, name))
