from types import SimpleNamespace

import pytest
import torch

import references
from harness import assert_same_bits
from tilewright.compat.sglang import SetKAndS, quant_to_nope_fp8_rope_bf16_pack_triton


def planes_of(pack):
    return pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_quantises_any_strides_and_leaves_its_input(anywhere, tokens):
    key = torch.randn(512, tokens).bfloat16().T
    before = key.clone()
    pack = quant_to_nope_fp8_rope_bf16_pack_triton(key)
    for got, expected in zip(planes_of(pack), references.quantize_latent(key), strict=True):
        assert got.dtype is expected.dtype
        assert_same_bits(got, expected)
    assert_same_bits(key, before)


def test_a_slice_of_a_pack_is_stored_where_flashmla_reads_it(anywhere):
    key = torch.randn(9, 512).bfloat16()
    pack = quant_to_nope_fp8_rope_bf16_pack_triton(key).slice_pack(slice(3, 6))
    pages = torch.zeros(4, 37440, dtype=torch.uint8)
    SetKAndS.execute(SimpleNamespace(page_size=64), pages, torch.tensor([-1, 130, -1]), pack)
    values = pages[2, 2 * 576 :][:448].view(torch.float8_e4m3fn).float()
    scales = (pages[2, 576 * 64 + 2 * 8 :][:7].float() - 127).exp2().repeat_interleave(64)
    torch.testing.assert_close(values * scales, key[4, :448].float(), rtol=2**-4, atol=1e-4)
    assert_same_bits(pages[2, 2 * 576 + 448 :][:128].view(torch.bfloat16), key[4, 448:])
    assert pages.count_nonzero() <= 583


def test_other_inputs_are_refused():
    with pytest.raises(TypeError, match="must be bfloat16, got float16"):
        quant_to_nope_fp8_rope_bf16_pack_triton(torch.zeros(2, 512).half())
    with pytest.raises(ValueError, match=r"must have shape \[any, 512\], got \[2, 576\]"):
        quant_to_nope_fp8_rope_bf16_pack_triton(torch.zeros(2, 576).bfloat16())
