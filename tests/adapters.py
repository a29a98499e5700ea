"""Checks for the ops that several generations of vLLM spell alike."""

import torch

import references
from harness import assert_rounded, assert_same_bits

ACTIVATIONS = {
    "silu_and_mul": ("silu", "halves"),
    "gelu_and_mul": ("gelu", "halves"),
    "gelu_tanh_and_mul": ("gelu_tanh", "halves"),
    "gelu_fast": ("gelu_tanh", "none"),
    "gelu_new": ("gelu_tanh", "none"),
    "gelu_quick": ("gelu_quick", "none"),
}

# The shapes of the positions, and of the tokens of the query.
TOKEN_SHAPES = [((6,), (6,)), ((2, 3), (2, 3)), ((6,), (2, 3)), ((2, 3), (6,)), ((6,), (6, 1))]
HEAD_SIZE, ROTATED = 24, 16


def check_activation(memory, function, dtype, activation, gate):
    x = memory.sliced((2, 3, 74), dtype).mul_(2)
    expected = references.activate(x, activation, gate)
    out = memory.poisoned(expected.shape, dtype)
    assert function(out, x) is None
    assert_rounded(out, expected, slack=1e-6, roundings=32 if dtype is torch.float32 else 1.5)


def assert_normalized(got, z, weight, epsilon, **options):
    assert_rounded(got, references.rms_norm(z, weight, epsilon, **options)[0], slack=4e-6)


def check_rms_norm(memory, function, dtype, weight):
    x, out = memory.sliced((2, 3, 50), dtype), memory.poisoned((2, 3, 50), dtype)
    assert function(out, x, weight, 0.25) is None
    assert_normalized(out, x, weight, 0.25)


def check_fused_add_rms_norm(memory, function, dtype, weight, *alpha):
    x, residual = (memory.sliced((2, 3, 50), dtype) for _ in range(2))
    scale = 1 if alpha in ((), (None,)) else alpha[0]
    z = (references.exact(x) + scale * references.exact(residual)).float().to(dtype)
    assert function(x, residual, weight, 0.25, *alpha) is None
    assert_same_bits(residual, z)
    assert_normalized(x, z, weight, 0.25)


def check_rotary(memory, function, dtype, shapes, is_neox, *rest, offsets=0, **options):
    """Rotates the q and k of a fused projection. `options` say what `rest` means."""
    fused = memory.random((*shapes[1], 7 * HEAD_SIZE), dtype)
    before = fused.clone()
    query, key, value = fused.split([3 * HEAD_SIZE, 2 * HEAD_SIZE, 2 * HEAD_SIZE], -1)
    positions, cos_sin = torch.randint(20, shapes[0]), memory.random((40, ROTATED), dtype)

    assert function(positions, query, key, HEAD_SIZE, cos_sin, is_neox, *rest) is None

    heads = before.view(-1, 7, HEAD_SIZE)[:, :5]
    rows = positions.flatten() + offsets
    expected = references.rotary(heads, rows, cos_sin, not is_neox, **options)
    assert_rounded(fused.view(-1, 7, HEAD_SIZE)[:, :5], expected, slack=2e-6)
    assert_same_bits(value, before[..., 5 * HEAD_SIZE :])


def check_compiles(function, *arguments):
    """One graph gives the results and the writes of a plain call."""
    torch.compiler.reset()
    copies = [each.detach().clone().requires_grad_(each.requires_grad) for each in arguments]
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(*copies)
    for traced, eager in zip([*got, *copies], [*function(*arguments), *arguments], strict=True):
        assert_same_bits(traced.detach(), eager.detach())
