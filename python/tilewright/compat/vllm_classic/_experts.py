"""The steps of a layer of experts."""

from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank
from tilewright.compat._scales import require_count
from tilewright.compat.vllm_classic._quantize import scaled_fp8_quant

_TRITON_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def topk_softmax(
    topk_weights: Tensor, topk_ids: Tensor, token_expert_indicies: Tensor, gating_output: Tensor
) -> None:
    """The weights are not renormalised. `token_expert_indicies[t, j]` becomes j · tokens + t."""
    indices = token_expert_indicies
    check_rank("topk_softmax", 2, topk_ids=topk_ids)
    check_dtype("topk_softmax", "token_expert_indicies", indices, torch.int32, torch.int64)
    if indices.shape != topk_ids.shape:
        raise ValueError(
            f"topk_softmax: `token_expert_indicies` must have shape {list(topk_ids.shape)}, "
            f"got {list(indices.shape)}"
        )
    ops.route_tokens(topk_weights, topk_ids, gating_output)
    numbers = torch.arange(indices.numel(), dtype=indices.dtype, device=indices.device)
    indices.T.copy_(numbers.view(indices.T.shape))


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """Sorts the routes by expert, and pads each expert's to whole blocks with the route count."""
    is_narrow = topk_ids.dtype in (torch.uint8, torch.int8, torch.int16)
    ops.sort_routes(
        sorted_token_ids,
        topk_ids.int() if is_narrow else topk_ids,
        num_experts,
        block_size=block_size,
        padding=topk_ids.numel(),
        block_experts=experts_ids,
        total=num_tokens_post_pad,
    )


def invoke_fused_moe_kernel(
    A: Tensor,  # noqa: N803
    B: Tensor,  # noqa: N803
    C: Tensor,  # noqa: N803
    A_scale: Tensor | None,  # noqa: N803
    B_scale: Tensor | None,  # noqa: N803
    topk_weights: Tensor,
    topk_ids: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    top_k: int,
    config: dict[str, Any],
    compute_type: object,
    use_fp8_w8a8: bool,
    use_int8_w8a16: bool,
) -> None:
    """C[route] = A[route // top_k] · B[expert]ᵀ, for the routes that `moe_align_block_size` listed.

    `compute_type` is C's dtype, as Triton's or PyTorch's.
    """
    op = "invoke_fused_moe_kernel"
    if _TRITON_DTYPES.get(str(compute_type), compute_type) not in (C.dtype, torch.float32):
        raise ValueError(f"{op}: `compute_type` must be {C.dtype} like `C`, got {compute_type}")
    if top_k < 1 or topk_ids.numel() % top_k:
        raise ValueError(f"{op}: `top_k` must divide the {topk_ids.numel()} routes, got {top_k}")
    if "BLOCK_SIZE_M" not in config:
        raise ValueError(f"{op}: `config` must have BLOCK_SIZE_M, got {list(config)}")
    if (use_fp8_w8a8 or use_int8_w8a16) and B_scale is None:
        raise ValueError(f"{op}: `B_scale` must come with a quantised `B`, got None")
    code: ops.WeightCode = "float"
    x, x_scale = A, A_scale
    if use_int8_w8a16:
        check_dtype(op, "B", B, torch.int8)
        code = "int8"
    if use_fp8_w8a8:
        check_dtype(op, "B", B, torch.float8_e4m3fn)
        require_count(op, "B_scale", B_scale, len(B))
        code = "e4m3"
        x, x_scale = scaled_fp8_quant(A, A_scale)
    ids = topk_ids.new_full((topk_ids.numel() // top_k, top_k), -1, dtype=torch.int32)
    ops.unsort_routes(
        ids, sorted_token_ids, expert_ids, num_tokens_post_padded, config["BLOCK_SIZE_M"]
    )
    ops.grouped_linear(
        C,
        x,
        B,
        B_scale,
        code=code,
        ids=ids,
        x_scales=x_scale,
        row_weights=topk_weights if mul_routed_weight else None,
    )
