"""The op layer of vLLM 0.6.3 (`vllm._custom_ops`), with the additions of Iluvatar's port."""

from tilewright.compat.vllm_classic._elementwise import (
    batched_rotary_embedding,
    fused_add_rms_norm,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh_and_mul,
    rms_norm,
    rotary_embedding,
    silu_and_mul,
)

__all__ = [
    "batched_rotary_embedding",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
]
