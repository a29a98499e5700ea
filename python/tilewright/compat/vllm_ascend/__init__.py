"""The op layer of vLLM-Ascend (`torch.ops._C_ascend`)."""

from tilewright.compat.vllm_ascend._experts import (
    grouped_matmul_swiglu_quant,
    grouped_matmul_swiglu_quant_weight_nz_tensor_list,
    moe_grouped_matmul,
)
from tilewright.compat.vllm_ascend._indexer import (
    npu_lightning_indexer,
    npu_lightning_indexer_quant,
)
from tilewright.compat.vllm_ascend._latent import batch_matmul_transpose, mla_preprocess
from tilewright.compat.vllm_ascend._lora import bgmv_expand, bgmv_shrink, sgmv_expand, sgmv_shrink
from tilewright.compat.vllm_ascend._routing import moe_gating_top_k, npu_moe_init_routing_custom
from tilewright.compat.vllm_ascend._rows import (
    npu_add_rms_norm_bias,
    npu_apply_top_k_top_p,
    npu_gemma_rms_norm,
)
from tilewright.compat.vllm_ascend._sparse import npu_sparse_flash_attention
from tilewright.compat.vllm_ascend._upkeep import (
    get_masked_input_and_mask,
    swap_blocks,
    transpose_kv_cache_by_block,
    weak_ref_tensor,
)

__all__ = [
    "batch_matmul_transpose",
    "bgmv_expand",
    "bgmv_shrink",
    "get_masked_input_and_mask",
    "grouped_matmul_swiglu_quant",
    "grouped_matmul_swiglu_quant_weight_nz_tensor_list",
    "mla_preprocess",
    "moe_gating_top_k",
    "moe_grouped_matmul",
    "npu_add_rms_norm_bias",
    "npu_apply_top_k_top_p",
    "npu_gemma_rms_norm",
    "npu_lightning_indexer",
    "npu_lightning_indexer_quant",
    "npu_moe_init_routing_custom",
    "npu_sparse_flash_attention",
    "sgmv_expand",
    "sgmv_shrink",
    "swap_blocks",
    "transpose_kv_cache_by_block",
    "weak_ref_tensor",
]
