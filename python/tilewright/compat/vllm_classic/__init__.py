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
from tilewright.compat.vllm_classic._quantize import (
    convert_fp8,
    permute_cols,
    scaled_fp8_quant,
    scaled_int8_quant,
)

__all__ = [
    "batched_rotary_embedding",
    "convert_fp8",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "permute_cols",
    "rms_norm",
    "rotary_embedding",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul",
]
