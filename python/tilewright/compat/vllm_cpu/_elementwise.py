"""Activations, norms and rotary."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._rotary import shaped_like_tokens


def silu_and_mul(out: Tensor, input: Tensor) -> None:
    ops.activate(out, input, "silu", "halves")


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    ops.activate(out, input, "gelu", "halves")


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    ops.activate(out, input, "gelu_tanh", "halves")


def gelu_tanh(out: Tensor, input: Tensor) -> None:
    ops.activate(out, input, "gelu_tanh")


gelu_new = gelu_fast = gelu_tanh


def gelu_quick(out: Tensor, input: Tensor) -> None:
    ops.activate(out, input, "gelu_quick")


def activation_lut_bf16(out: Tensor, input: Tensor, activation: str) -> None:
    if activation != "gelu":
        raise ValueError(f"activation_lut_bf16: `activation` must be gelu, got {activation!r}")
    if input.dtype is not torch.bfloat16:
        raise TypeError(f"activation_lut_bf16: `input` must be bfloat16, got {input.dtype}")
    ops.activate(out, input, "gelu")


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    ops.rms_norm(out, input, weight, epsilon)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    """residual ← input + residual, then input ← rms_norm(residual)."""
    ops.rms_norm(input, input, weight, epsilon, residual=residual, residual_out=residual)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    ops.rotary(
        query,
        key,
        shaped_like_tokens(positions, query, head_size),
        cos_sin_cache,
        head_size=head_size,
        interleaved=not is_neox,
        channel_offset=rope_dim_offset,
        inverse=inverse,
    )
