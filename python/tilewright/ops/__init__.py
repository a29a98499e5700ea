"""The kernels. Importing this module also registers each as `torch.ops.tilewright.NAME`.

An op writes to the tensors that it is given, and returns None. A bad argument raises `ValueError`
or `TypeError` before anything is written.
"""

from tilewright.ops._activation import activate
from tilewright.ops._attention import paged_attention, sparse_attention
from tilewright.ops._experts import mix_experts
from tilewright.ops._gather import gather_columns
from tilewright.ops._grouped_linear import add_lora, grouped_linear
from tilewright.ops._indexer import select_keys
from tilewright.ops._kv_cache import map_slots, write_kv_cache
from tilewright.ops._latent_cache import quantize_latent, store_latent, write_latent_cache
from tilewright.ops._latent_projection import head_linear, project_latent
from tilewright.ops._linear import gather_packed_rows, linear, pack_weight
from tilewright.ops._norm import rms_norm
from tilewright.ops._quantize import activate_quantize, dequantize, quantize, rms_norm_quantize
from tilewright.ops._quantized_linear import (
    SCALE_TILE,
    dequantize_weight,
    quantized_linear,
    repack_weight,
)
from tilewright.ops._rotary import rotary
from tilewright.ops._routing import (
    combine_routes,
    permute_quantize,
    permute_rows,
    route_tokens,
    sort_routes,
    unsort_routes,
)
from tilewright.ops._sampling import apply_penalties, filter_logits, sample
from tilewright.ops._types import (
    Activation,
    Formula,
    Gate,
    InputCode,
    Layout,
    Scoring,
    WeightCode,
    WeightFormat,
)
from tilewright.ops._upkeep import advance_requests, copy_pages, mask_vocabulary, transpose_pages

__all__ = [
    "SCALE_TILE",
    "Activation",
    "Formula",
    "Gate",
    "InputCode",
    "Layout",
    "Scoring",
    "WeightCode",
    "WeightFormat",
    "activate",
    "activate_quantize",
    "add_lora",
    "advance_requests",
    "apply_penalties",
    "combine_routes",
    "copy_pages",
    "dequantize",
    "dequantize_weight",
    "filter_logits",
    "gather_columns",
    "gather_packed_rows",
    "grouped_linear",
    "head_linear",
    "linear",
    "map_slots",
    "mask_vocabulary",
    "mix_experts",
    "pack_weight",
    "paged_attention",
    "permute_quantize",
    "permute_rows",
    "project_latent",
    "quantize",
    "quantize_latent",
    "quantized_linear",
    "repack_weight",
    "rms_norm",
    "rms_norm_quantize",
    "rotary",
    "route_tokens",
    "sample",
    "select_keys",
    "sort_routes",
    "sparse_attention",
    "store_latent",
    "transpose_pages",
    "unsort_routes",
    "write_kv_cache",
    "write_latent_cache",
]
