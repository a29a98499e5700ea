"""Marlin and its relatives. No kernel here needs `workspace`, so it stays as it was."""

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
    code = code_of_type(op, "b_q_type", b_q_type)
    zeros, groups, order = unless_empty(b_zeros), unless_empty(g_idx), unless_empty(perm)
    if has_zp and b_q_type.bias:
        raise ValueError(f"{op}: `b_q_type` must have no bias with `has_zp`, got {b_q_type}")
    if has_zp == (zeros is None):
        raise ValueError(
            f"{op}: `b_zeros` must be empty exactly if `has_zp` is false, "
            f"got shape {list(b_zeros.shape)}"
        )
    if (groups is None) != (order is None) or (order is not None and g_idx.shape != perm.shape):
        raise ValueError(
            f"{op}: `g_idx` must have the shape of `perm`, {list(perm.shape)}, "
            f"got {list(g_idx.shape)}"
        )
    return product(
        a,
        size_n,
        a.dtype,
        b_q_weight,
        b_scales,
        zeros,
        format="marlin",
        code=code,
        zero=-1 if has_zp else b_q_type.bias,
        groups=None if is_k_full else groups,
        order=order,
    )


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
    for expert in range(len(experts)):
        order = None if perms is None else perms[expert]
        ops.repack_weight(
            out[expert], experts[expert], format=format, code=code, order=order, out_format="marlin"
        )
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
