"""Defines `torch.ops._C` as the supported release of vLLM calls it on a CPU.

An op that is absent here stays absent, because vLLM picks its code paths by what exists.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat import vllm_cpu
from tilewright.integrations.vllm.ops import _batch, _experts, _latent, _quantized, _sampling


def _weight_packed_linear(
    out: Tensor, mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool
) -> None:
    ops.linear(out, mat1, mat2, bias, layout="packed" if is_vnni else "rows")


def _get_scheduler_metadata(*arguments: Any) -> Tensor:
    return vllm_cpu.get_scheduler_metadata(*arguments[:12])  # The rest is the cache's dtype.


_CACHE_KIND = 'float k_scale=1.0, float v_scale=1.0, str kv_cache_dtype="auto"'
_ACTIVATIONS = (
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_tanh",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
)

_AS_IN_COMPAT = (
    *(f"{name}(Tensor! out, Tensor input) -> ()" for name in _ACTIVATIONS),
    "activation_lut_bf16(Tensor! out, Tensor input, str activation) -> ()",
    "rms_norm(Tensor! out, Tensor input, Tensor? weight, float epsilon) -> ()",
    "fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()",
    "rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()",
    "create_onednn_mm_handler(Tensor b, int primitive_cache_size) -> int",
    "release_dnnl_matmul_handler(int handler) -> ()",
    "onednn_mm(Tensor! c, Tensor a, Tensor? bias, Tensor handler_tensor) -> ()",
    "is_onednn_acl_supported() -> bool",
    "convert_weight_packed(Tensor! weight) -> Tensor",
    "static_scaled_int8_quant(Tensor! out, Tensor input, Tensor scale, Tensor? azp) -> ()",
    "dynamic_scaled_int8_quant(Tensor! out, Tensor input, Tensor! scale, Tensor!? azp) -> ()",
    "create_onednn_scaled_mm_handler(Tensor b, Tensor b_scales, ScalarType output_type, "
    "bool dynamic_act_quant, bool use_azp, int primitive_cache_size) -> int",
    "onednn_scaled_mm(Tensor! c, Tensor a, Tensor a_scales, Tensor? azp, Tensor? azp_adj, "
    "Tensor? bias, Tensor handler_tensor) -> ()",
    "int8_scaled_mm_with_quant(Tensor mat1, Tensor mat2, Tensor scales2, Tensor? bias, "
    "ScalarType out_dtype, bool is_vnni) -> Tensor",
    "fp8_scaled_mm_cpu(Tensor mat1, Tensor mat2, Tensor scales2, SymInt[] block_size, "
    "Tensor? bias, ScalarType out_dtype, bool is_vnni) -> Tensor",
    "convert_scale_packed(Tensor scale) -> Tensor",
    "convert_weight_packed_scale_zp(Tensor weight, Tensor qzeros, Tensor scales, "
    "int quant_method_4bit) -> (Tensor, Tensor, Tensor)",
    "int4_scaled_mm_cpu(Tensor x, Tensor w, Tensor w_zeros, Tensor w_scales, Tensor? bias) "
    "-> Tensor",
    "prepack_moe_weight(Tensor weight, Tensor(a1!) packed_weight, str isa) -> ()",
    "cpu_fused_moe(Tensor(a0!) output, Tensor input, Tensor w13, Tensor w2, Tensor? w13_bias, "
    "Tensor? w2_bias, Tensor topk_weights, Tensor topk_id, bool skip_weighted, str act, str isa) "
    "-> ()",
    "dynamic_4bit_int_moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor w13_packed, "
    "Tensor w2_packed, int hidden_size, int intermediate_size, int group_size, "
    "bool apply_router_weight_on_input, int activation_kind) -> Tensor",
    "cpu_attn_has_isa(str isa) -> bool",
    "cpu_attn_reshape_and_cache(Tensor key, Tensor value, Tensor(a2!) key_cache, "
    f"Tensor(a3!) value_cache, Tensor slot_mapping, str isa, {_CACHE_KIND}) -> ()",
    "cpu_attention_with_kv_cache(Tensor query, Tensor key_cache, Tensor value_cache, "
    "Tensor(a3!) output, Tensor query_start_loc, Tensor seq_lens, float scale, bool causal, "
    "Tensor? alibi_slopes, SymInt sliding_window_size, Tensor block_table, float softcap, "
    f"Tensor scheduler_metadata, Tensor? s_aux, Tensor? dynamic_causal, {_CACHE_KIND}) -> ()",
    "mla_decode_kvcache(Tensor! out, Tensor query, Tensor kv_cache, float scale, "
    "Tensor block_tables, Tensor seq_lens) -> ()",
    "compute_slot_mapping_kernel_impl(Tensor query_start_loc, Tensor positions, "
    "Tensor block_table, Tensor(a3!) slot_mapping, SymInt block_size) -> ()",
    "init_cpu_memory_env(SymInt[] node_ids) -> ()",
)

KERNELS: dict[str, Callable[..., Any]] = {
    **{schema: getattr(vllm_cpu, schema.partition("(")[0]) for schema in _AS_IN_COMPAT},
    "weight_packed_linear(Tensor(a0!) out, Tensor(a1) mat1, Tensor(a2) mat2, Tensor(a3)? bias, "
    "bool is_vnni) -> ()": _weight_packed_linear,
    "get_scheduler_metadata(int num_req, int num_heads_q, int num_heads_kv, int head_dim, "
    "Tensor seq_lens, ScalarType dtype, Tensor query_start_loc, bool casual, int window_size, "
    'str isa_hint, bool enable_kv_split, Tensor? dynamic_causal, str kv_cache_dtype="auto") '
    "-> Tensor": _get_scheduler_metadata,
    **_batch.KERNELS,
    **_experts.KERNELS,
    **_latent.KERNELS,
    **_quantized.KERNELS,
    **_sampling.KERNELS,
}
"""By schema."""

_library = torch.library.Library("_C", "FRAGMENT")
for _schema, _kernel in KERNELS.items():
    _name = _library.define(_schema)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    if "!" in _schema and _schema.endswith("-> ()"):
        torch.library.register_fake(f"_C::{_name}", lambda *_, **__: None, lib=_library)
