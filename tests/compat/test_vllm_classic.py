import pytest
import torch

import adapters
from harness import each_float, refused
from tilewright.compat import vllm_classic as layer

each_style = pytest.mark.parametrize("is_neox", [True, False], ids=["neox", "gptj"])
each_token_shape = pytest.mark.parametrize("shapes", adapters.TOKEN_SHAPES, ids=str)


@each_float
@pytest.mark.parametrize("name", adapters.ACTIVATIONS)
def test_activations(cpu, dtype, name):
    adapters.check_activation(cpu, getattr(layer, name), dtype, *adapters.ACTIVATIONS[name])


@each_float
def test_rms_norm(cpu, dtype):
    adapters.check_rms_norm(cpu, layer.rms_norm, dtype, cpu.random((50,), dtype))


@each_float
@pytest.mark.parametrize("alpha", [(), (None,), (0.25,), (2,), (0,)], ids=str)
def test_fused_add_rms_norm(cpu, dtype, alpha):
    weight = cpu.random((50,), dtype)
    adapters.check_fused_add_rms_norm(cpu, layer.fused_add_rms_norm, dtype, weight, *alpha)


@each_style
@each_token_shape
def test_rotary_embedding(cpu, is_neox, shapes):
    adapters.check_rotary(cpu, layer.rotary_embedding, torch.float16, shapes, is_neox)


@each_style
@each_token_shape
def test_batched_rotary_embedding(cpu, is_neox, shapes):
    offsets = torch.randint(1, 20, (6,))
    arguments = (torch.bfloat16, shapes, is_neox, adapters.ROTATED, offsets)
    adapters.check_rotary(cpu, layer.batched_rotary_embedding, *arguments, offsets=offsets)


def test_compiles():
    def block(x, residual, weight, positions, cos_sin):
        layer.fused_add_rms_norm(x, residual, weight, 1e-5, 0.5)
        layer.batched_rotary_embedding(positions, x, residual, 8, cos_sin, True, 8, positions)
        out = x.new_empty(2, 3, 8)
        layer.silu_and_mul(out, x)
        return [out]

    x, residual, weight = torch.randn(2, 3, 16), torch.randn(2, 3, 16), torch.randn(16)
    adapters.check_compiles(block, x, residual, weight, torch.arange(6), torch.randn(12, 8))


def test_bad_arguments():
    query, key, cos_sin = torch.randn(2, 16), torch.randn(2, 8), torch.randn(10, 8)
    positions = torch.tensor([0, 9])
    rotate = layer.batched_rotary_embedding
    with refused(r"`rot_dim` must be the width of `cos_sin_cache` \[10, 8\], got 4", query, key):
        rotate(positions, query, key, 8, cos_sin, True, 4, torch.tensor([0, 0]))
    with refused("within the 10 rows of `cos_sin`, got 10 for token 1", query, key):
        rotate(positions, query, key, 8, cos_sin, True, 8, torch.tensor([0, 1]))
    with refused(r"`query` must have the shape of `positions`, \[1, 3\]", query, key):
        layer.rotary_embedding(torch.tensor([[0, 1, 2]]), query, key, 8, cos_sin, True)
    with refused(r"`residual` must have shape \[2, 16\], got \[2, 8\]", query, key):
        layer.fused_add_rms_norm(query, key, torch.ones(16), 1e-6)
    with refused(r"`out` must have shape \[2, 16\], got \[2, 8\]", key):
        layer.gelu_quick(key, query)
