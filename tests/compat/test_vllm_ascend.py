import math

import pytest
import torch

import adapters
import references
from harness import assert_rounded, assert_same_bits, each_float, refused
from tilewright.compat import vllm_ascend as layer

each_shape = pytest.mark.parametrize(
    ("leading", "normalized"),
    [((5,), (70,)), ((2, 3), (33,)), ((3,), (4, 9)), ((), (2, 3, 5)), ((0,), (4, 9))],
    ids=str,
)


def check_norm(y, rstd, x, gamma, epsilon, beta=None, weight_offset=0.0):
    def joined(tensor):
        return None if tensor is None else tensor.flatten(-gamma.ndim)

    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert (rstd.shape, rstd.dtype) == (x.shape[: -gamma.ndim] + (1,) * gamma.ndim, torch.float32)
    options = {"weight_offset": weight_offset, "bias": joined(beta)}
    adapters.assert_normalized(joined(y), joined(x), joined(gamma), epsilon, **options)
    assert_rounded(joined(rstd), references.rms_norm(joined(x), eps=epsilon)[1], roundings=16)


@each_float
@each_shape
def test_gemma_rms_norm(cpu, dtype, leading, normalized):
    x, gamma = cpu.sliced(leading + normalized, dtype), cpu.random(normalized, dtype)
    before = x.clone()
    check_norm(*layer.npu_gemma_rms_norm(x, gamma, 0.25), x, gamma, 0.25, weight_offset=1.0)
    assert_same_bits(x, before)


@each_float
@each_shape
def test_add_rms_norm_bias(cpu, dtype, leading, normalized):
    x1, x2 = (cpu.sliced(leading + normalized, dtype) for _ in range(2))
    gamma, before = cpu.random(normalized, dtype), torch.stack([x1, x2])
    for beta in (None, cpu.random(normalized, dtype)):
        y, rstd, x = layer.npu_add_rms_norm_bias(x1, x2, gamma, beta, 0.25)
        assert_same_bits(torch.stack([x1, x2]), before)
        assert_same_bits(x, x1 + x2)
        check_norm(y, rstd, x, gamma, 0.25, beta)


def test_the_default_epsilon():
    x, gamma = torch.zeros(1, 4), torch.ones(4)
    assert layer.npu_gemma_rms_norm(x, gamma)[1].item() == pytest.approx(1000)
    assert layer.npu_add_rms_norm_bias(x, x, gamma)[1].item() == pytest.approx(1000)


@each_float
@pytest.mark.parametrize("given", ["p", "k", "pk"])
def test_top_k_top_p(cpu, dtype, given):
    # Halves tie often, and ties decide both cuts.
    logits = cpu.put((torch.randn(6, 500) * 4).round().div(2).to(dtype))
    before = logits.clone()
    p = torch.tensor([0.9, 0.3, 1.0, 0.0, 0.75, 0.6], dtype=dtype) if "p" in given else None
    k = torch.tensor([40, 7, 1, 500, 9999, 0], dtype=torch.int32) if "k" in given else None

    out = layer.npu_apply_top_k_top_p(logits, p, k)

    assert_same_bits(logits, before)
    for i, row in enumerate(logits):
        top_k, top_p = 0 if k is None else int(k[i]), 1 if p is None else float(p[i])
        kept = references.survivors(row, top_k=top_k, top_p=top_p)
        assert_same_bits(out[i], row.masked_fill(~kept, -math.inf))


def test_compiles():
    def block(x, gamma, k):
        y, rstd, total = layer.npu_add_rms_norm_bias(x, x, gamma, gamma)
        y, _ = layer.npu_gemma_rms_norm(y, gamma)
        return rstd, total, layer.npu_apply_top_k_top_p(y.flatten(1), k=k)

    adapters.check_compiles(block, torch.randn(2, 3, 8), torch.randn(3, 8), torch.tensor([2, 9]))


def test_bad_arguments():
    x, gamma = torch.randn(2, 3, 8), torch.randn(3, 8)
    for wrong in (gamma.view(8, 3), gamma.flatten(), gamma[0, 0], x[None]):
        with refused(r"npu_gemma_rms_norm: `gamma` must .* last dimensions of \[2, 3, 8\], got"):
            layer.npu_gemma_rms_norm(x, wrong)
    with refused(r"npu_add_rms_norm_bias: `x2` must have shape \[2, 3, 8\], got \[2, 8, 3\]"):
        layer.npu_add_rms_norm_bias(x, x.view(2, 8, 3), gamma)
    with refused(r"npu_add_rms_norm_bias: `beta` must have shape \[3, 8\], got \[8, 3\]"):
        layer.npu_add_rms_norm_bias(x, x, gamma, gamma.view(8, 3))
    with refused("must be float32, got float16", error=TypeError):
        layer.npu_gemma_rms_norm(x, gamma.half())
    with refused("at least one of `p` and `k` must be given"):
        layer.npu_apply_top_k_top_p(gamma)
    with refused(r"`top_k` must have shape \[3\], got \[1\]"):
        layer.npu_apply_top_k_top_p(gamma, k=torch.tensor([1]))
    with refused("`top_p` must be 0 to 1, got 1.5 for request 2"):
        layer.npu_apply_top_k_top_p(gamma, torch.tensor([1, 1, 1.5]))
