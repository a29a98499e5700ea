from torch import Tensor

from tilewright import ops
from tilewright.compat._rotary import shaped_like_tokens


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    ops.activate(out, x, "silu", "halves")


def gelu_and_mul(out: Tensor, x: Tensor) -> None:
    ops.activate(out, x, "gelu", "halves")


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> None:
    ops.activate(out, x, "gelu_tanh", "halves")


def gelu_fast(out: Tensor, x: Tensor) -> None:
    ops.activate(out, x, "gelu_tanh")


def gelu_new(out: Tensor, x: Tensor) -> None:
    ops.activate(out, x, "gelu_tanh")


def gelu_quick(out: Tensor, x: Tensor) -> None:
    ops.activate(out, x, "gelu_quick")


def rms_norm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    ops.rms_norm(out, input, weight, epsilon)


def fused_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    epsilon: float,
    residual_alpha: float | None = 1,
) -> None:
    """residual ← input + residual_alpha · residual, then input ← rms_norm(residual)."""
    scale = 1.0 if residual_alpha is None else residual_alpha
    ops.rms_norm(
        input,
        input,
        weight,
        epsilon,
        residual=residual,
        residual_scale=scale,
        residual_out=residual,
    )


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    positions = shaped_like_tokens(positions, query, head_size)
    ops.rotary(query, key, positions, cos_sin_cache, head_size=head_size, interleaved=not is_neox)


def batched_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rot_dim: int,
    cos_sin_cache_offsets: Tensor,
) -> None:
    if cos_sin_cache.shape[-1:] != (rot_dim,):
        raise ValueError(
            "batched_rotary_embedding: `rot_dim` must be the width of `cos_sin_cache` "
            f"{list(cos_sin_cache.shape)}, got {rot_dim}"
        )
    ops.rotary(
        query,
        key,
        shaped_like_tokens(positions, query, head_size),
        cos_sin_cache,
        head_size=head_size,
        interleaved=not is_neox,
        position_offsets=cos_sin_cache_offsets,
    )
