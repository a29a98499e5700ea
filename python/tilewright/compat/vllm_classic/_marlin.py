"""Marlin and its relatives. No kernel here needs `workspace`, so it stays as it was."""

from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, product
from tilewright.compat.vllm_classic._checkpoints import unless_empty
from tilewright.compat.vllm_classic._scalar_type import AnyScalarType, code_of_bits, code_of_type


def _check_sizes(op: str, a: Tensor, size_m: int, size_n: int, size_k: int) -> None:
    """The native op compares the weight with `size_n`."""
    if a.shape != (size_m, size_k):
        raise ValueError(f"{op}: `a` must have shape [{size_m}, {size_k}], got {list(a.shape)}")
    if size_n < 0:
        raise ValueError(f"{op}: `size_n` must be 0 or more, got {size_n}")


def marlin_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    workspace: Tensor,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Tensor:
    _check_sizes("marlin_gemm", a, size_m, size_n, size_k)
    return product(a, size_n, a.dtype, b_q_weight, b_scales, format="marlin", code="uint4")


def _described(
    op: str, b_zeros: Tensor, g_idx: Tensor, perm: Tensor, b_q_type: AnyScalarType, is_k_full: bool
) -> dict[str, Any]:
    """The native options of a weight in Marlin's tiles, where an empty tensor is an absent one."""
    code = code_of_type(op, "b_q_type", b_q_type)
    zeros, groups, order = unless_empty(b_zeros), unless_empty(g_idx), unless_empty(perm)
    if zeros is not None and b_q_type.bias:
        raise ValueError(f"{op}: `b_q_type` must have no bias with zero points, got {b_q_type}")
    if (groups is None) != (order is None) or (order is not None and g_idx.shape != perm.shape):
        raise ValueError(
            f"{op}: `g_idx` must have the shape of `perm`, {list(perm.shape)}, "
            f"got {list(g_idx.shape)}"
        )
    return {
        "zeros": zeros,
        "format": "marlin",
        "code": code,
        "zero": b_q_type.bias if zeros is None else -1,
        "groups": None if is_k_full else groups,
        "order": order,
    }


def gptq_marlin_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_zeros: Tensor,
    g_idx: Tensor,
    perm: Tensor,
    workspace: Tensor,
    b_q_type: AnyScalarType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    has_zp: bool = False,
    use_fp32_reduce: bool = False,
) -> Tensor:
    """`is_k_full` promises equal groups, so `g_idx` is not read. Sums are always f32."""
    op = "gptq_marlin_gemm"
    _check_sizes(op, a, size_m, size_n, size_k)
    if has_zp == (unless_empty(b_zeros) is None):
        raise ValueError(
            f"{op}: `b_zeros` must be empty exactly if `has_zp` is false, "
            f"got shape {list(b_zeros.shape)}"
        )
    weight = _described(op, b_zeros, g_idx, perm, b_q_type, is_k_full)
    return product(a, size_n, a.dtype, b_q_weight, b_scales, **weight)


def marlin_gemm_moe(
    a: Tensor,
    b_q_weights: Tensor,
    sorted_ids: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b_scales: Tensor,
    b_zero_points: Tensor,
    g_idx: Tensor,
    perm: Tensor,
    workspace: Tensor,
    b_q_type: AnyScalarType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    num_experts: int,
    topk: int,
    moe_block_size: int,
    replicate_input: bool,
    apply_weights: bool,
) -> Tensor:
    """`gptq_marlin_gemm` for each route, as `[size_m, topk, size_n]`.

    `a` has a row for each token if `replicate_input`, or else for each route. `sorted_ids` and
    `moe_block_size` say again what `topk_ids` does, and are not read.
    """
    op = "marlin_gemm_moe"
    _check_sizes(op, a, size_m * (1 if replicate_input else topk), size_n, size_k)
    if topk_ids.shape != (size_m, topk):
        raise ValueError(
            f"{op}: `topk_ids` must have shape [{size_m}, {topk}], got {list(topk_ids.shape)}"
        )
    if b_q_weights.shape[:1] != (num_experts,):
        raise ValueError(
            f"{op}: `b_q_weights` must have {num_experts} experts, "
            f"got shape {list(b_q_weights.shape)}"
        )
    weight = _described(op, b_zero_points, g_idx, perm, b_q_type, is_k_full)
    out = a.new_zeros(size_m, topk, size_n)
    factors = topk_weights if apply_weights else None
    ops.grouped_linear(out, a, b_q_weights, b_scales, **weight, ids=topk_ids, row_weights=factors)
    return out


def fp8_marlin_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    workspace: Tensor,
    num_bits: int,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Tensor:
    _check_sizes("fp8_marlin_gemm", a, size_m, size_n, size_k)
    if num_bits != 8:
        raise ValueError(f"fp8_marlin_gemm: `num_bits` must be 8, got {num_bits}")
    return product(a, size_n, a.dtype, b_q_weight, b_scales, format="marlin", code="e4m3")


def gptq_marlin_24_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_meta: Tensor,
    b_scales: Tensor,
    workspace: Tensor,
    b_q_type: AnyScalarType,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Tensor:
    _check_sizes("gptq_marlin_24_gemm", a, size_m, size_n, size_k)
    return product(
        a,
        size_n,
        a.dtype,
        b_q_weight,
        b_scales,
        format="marlin_sparse",
        code=code_of_type("gptq_marlin_24_gemm", "b_q_type", b_q_type),
        zero=b_q_type.bias,
        table=b_meta,
    )


def marlin_qqq_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    s_tok: Tensor,
    s_ch: Tensor,
    s_group: Tensor,
    workspace: Tensor,
    size_m: int,
    size_n: int,
    size_k: int,
) -> Tensor:
    _check_sizes("marlin_qqq_gemm", a, size_m, size_n, size_k)
    check_dtype("marlin_qqq_gemm", "a", a, torch.int8)
    return product(
        a,
        size_n,
        torch.float16,
        b_q_weight,
        s_ch,
        format="qqq",
        code="uint4",
        table=unless_empty(s_group),
        x_scales=s_tok,
    )


def _to_marlin(
    op: str,
    format: ops.WeightFormat,
    experts: Tensor,
    perms: Tensor | None,
    size_k: int,
    size_n: int,
    num_bits: int,
) -> Tensor:
    """Repacks each matrix of `experts`, in the order of its row of `perms`."""
    code = code_of_bits(op, "num_bits", num_bits)
    per_word = 32 // num_bits
    words = (size_k / per_word, size_n) if format == "gptq" else (size_k, size_n / per_word)
    if experts.shape[1:] != words:
        raise ValueError(
            f"{op}: `b_q_weight` must hold {size_k} by {size_n} codes of {num_bits} bits, "
            f"got {list(experts.shape[1:])} words"
        )
    if perms is not None and perms.shape != (len(experts), size_k):
        raise ValueError(
            f"{op}: `perm` must be empty or have {size_k} elements for each matrix, "
            f"got {perms.numel()} in all"
        )
    out = experts.new_empty(len(experts), (size_k + 15) // 16, size_n * num_bits // 2)
    ops.repack_weight(out, experts, format=format, code=code, order=perms, out_format="marlin")
    return out


def gptq_marlin_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """Input i of the result is input `perm[i]`, unless that is empty."""
    experts, perms = b_q_weight[None], unless_empty(perm[None])
    return _to_marlin("gptq_marlin_repack", "gptq", experts, perms, size_k, size_n, num_bits)[0]


def awq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    experts = b_q_weight[None]
    return _to_marlin("awq_marlin_repack", "awq", experts, None, size_k, size_n, num_bits)[0]


def gptq_marlin_moe_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    op = "gptq_marlin_moe_repack"
    return _to_marlin(op, "gptq", b_q_weight, unless_empty(perm), size_k, size_n, num_bits)


def awq_marlin_moe_repack(
    b_q_weight: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    """AWQ has no act-order, so `perm` has no effect."""
    return _to_marlin("awq_marlin_moe_repack", "awq", b_q_weight, None, size_k, size_n, num_bits)
