"""The op layer of vLLM's CPU back end (`torch.ops._C`), as of mid 2026."""

from tilewright.compat.vllm_cpu._attention import (
    compute_slot_mapping_kernel_impl,
    cpu_attention_with_kv_cache,
    cpu_attn_has_isa,
    cpu_attn_reshape_and_cache,
    get_scheduler_metadata,
)
from tilewright.compat.vllm_cpu._elementwise import (
    activation_lut_bf16,
    fused_add_rms_norm,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh,
    gelu_tanh_and_mul,
    rms_norm,
    rotary_embedding,
    silu_and_mul,
)
from tilewright.compat.vllm_cpu._linear import (
    convert_weight_packed,
    create_onednn_mm_handler,
    is_onednn_acl_supported,
    onednn_mm,
    release_dnnl_matmul_handler,
    weight_packed_linear,
)
from tilewright.compat.vllm_cpu._memory import init_cpu_memory_env
from tilewright.compat.vllm_cpu._quantize import (
    dynamic_per_token_scaled_fp8_quant,
    dynamic_scaled_fp8_quant,
    dynamic_scaled_int8_quant,
    static_scaled_fp8_quant,
    static_scaled_int8_quant,
)

__all__ = [
    "activation_lut_bf16",
    "compute_slot_mapping_kernel_impl",
    "convert_weight_packed",
    "cpu_attention_with_kv_cache",
    "cpu_attn_has_isa",
    "cpu_attn_reshape_and_cache",
    "create_onednn_mm_handler",
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "dynamic_scaled_int8_quant",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "get_scheduler_metadata",
    "init_cpu_memory_env",
    "is_onednn_acl_supported",
    "onednn_mm",
    "release_dnnl_matmul_handler",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "static_scaled_fp8_quant",
    "static_scaled_int8_quant",
    "weight_packed_linear",
]
