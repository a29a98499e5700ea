"""GEMMs on weights as checkpoints store them: AWQ, GPTQ, AQLM and plain 8-bit codes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank, product
from tilewright.compat.vllm_classic._scalar_type import code_of_bits

_GPTQ_BITS = (2, 3, 4, 8)


def unless_empty(tensor: Tensor) -> Tensor | None:
    """vLLM leaves an argument out by passing an empty or a meta tensor."""
    return None if tensor.is_meta or tensor.numel() == 0 else tensor


def awq_dequantize(
    qweight: Tensor, scales: Tensor, zeros: Tensor, split_k_iters: int, thx: int, thy: int
) -> Tensor:
    """The `[k, n]` weight. The last three arguments have no effect."""
    check_rank("awq_dequantize", 2, qweight=qweight)
    out = scales.new_empty(len(qweight), 8 * qweight.shape[1])
    ops.dequantize_weight(out.t(), qweight, scales, zeros, format="awq", code="uint4")
    return out


def awq_gemm(
    input: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    pack_factor: int,
    group_size: int = 128,
) -> Tensor:
    """The shapes give the groups. `group_size` counts only if they cannot all be equal."""
    check_rank("awq_gemm", 2, qweight=qweight, scales=scales)
    if pack_factor not in (4, 8):
        raise ValueError(f"awq_gemm: `pack_factor` must be 4 or 8, got {pack_factor}")
    return product(
        input,
        pack_factor * qweight.shape[1],
        input.dtype,
        qweight,
        scales,
        qzeros,
        format="awq",
        code="uint4" if pack_factor == 8 else "uint8",
        group_size=group_size if len(qweight) % max(len(scales), 1) else 0,
    )


def gptq_gemm(
    a: Tensor,
    b_q_weight: Tensor,
    b_gptq_qzeros: Tensor,
    b_gptq_scales: Tensor,
    b_g_idx: Tensor,
    use_exllama: bool,
    bit: int,
) -> Tensor:
    """`b_g_idx` is each input's group, or with `use_exllama` what `gptq_shuffle` was given."""
    check_rank("gptq_gemm", 2, b_q_weight=b_q_weight)
    indices = unless_empty(b_g_idx)
    return product(
        a,
        b_q_weight.shape[1],
        a.dtype,
        b_q_weight,
        b_gptq_scales,
        b_gptq_qzeros,
        format="gptq",
        code=code_of_bits("gptq_gemm", "bit", bit, _GPTQ_BITS),
        groups=None if use_exllama else indices,
        order=indices if use_exllama else None,
    )


def gptq_shuffle(q_weight: Tensor, q_perm: Tensor, bit: int) -> None:
    """Input i becomes what input `q_perm[i]` was."""
    code = code_of_bits("gptq_shuffle", "bit", bit, _GPTQ_BITS)
    if (order := unless_empty(q_perm)) is not None:
        ops.repack_weight(
            q_weight, q_weight.clone(), format="gptq", code=code, order=order, out_format="gptq"
        )


def cutlass_scaled_mm_supports_fp8(cuda_device_capability: int) -> bool:
    return cuda_device_capability >= 89


def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """a · scale_a · b · scale_b + bias, in int8 or e4m3. `b` `[k, n]` is column-major."""
    check_rank("cutlass_scaled_mm", 2, b=b)
    check_dtype("cutlass_scaled_mm", "b", b, torch.int8, torch.float8_e4m3fn)
    return product(
        a,
        b.shape[1],
        out_dtype,
        b.t(),
        scale_b.flatten(),
        code="int8" if b.dtype is torch.int8 else "e4m3",
        x_scales=scale_a.flatten(),
        bias=bias,
    )


def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The same in int8, with azp · azp_adj, or `azp_adj` alone, taken from a · b."""
    op = "cutlass_scaled_mm_azp"
    check_rank(op, 2, b=b)
    check_dtype(op, "b", b, torch.int8)
    check_dtype(op, "azp_adj", azp_adj, torch.int32)
    return product(
        a,
        b.shape[1],
        out_dtype,
        b.t(),
        scale_b.flatten(),
        x_scales=scale_a.flatten(),
        x_zeros=None if azp is None else azp.flatten(),
        weight_sums=azp_adj.flatten(),
        bias=bias,
    )


def linear_w8a16(
    x: Tensor, qweight: Tensor, scales: Tensor, group_size: int = -1, format: str = "TN"
) -> Tensor:
    """`qweight` is int8 `[n, k]` for "TN" and `[k, n]` for "NN". `scales` is `[groups, n]`."""
    if format not in ("TN", "NN"):
        raise ValueError(f"linear_w8a16: `format` must be TN or NN, got {format!r}")
    check_rank("linear_w8a16", 2, qweight=qweight)
    check_dtype("linear_w8a16", "qweight", qweight, torch.int8)
    by_rows = format == "TN"
    channels, depth = qweight.shape if by_rows else qweight.shape[::-1]
    return product(
        x,
        channels,
        x.dtype,
        qweight,
        scales.t() if by_rows else scales,
        format="rows" if by_rows else "columns",
        group_size=depth if group_size == -1 else group_size,
    )


def _aqlm_parts(
    op: str, codes: Tensor, codebooks: Tensor, sizes: Sequence[int]
) -> list[tuple[slice, Tensor]]:
    """The channels and the codebooks of each partition."""
    check_rank(op, 3, codes=codes)
    channels, _, books = codes.shape
    if sum(sizes) != channels or any(size < 0 for size in sizes):
        raise ValueError(
            f"{op}: `codebook_partition_sizes` must add up to {channels}, got {list(sizes)}"
        )
    if len(codebooks) != books * len(sizes):
        raise ValueError(
            f"{op}: `codebooks` must have {books} for each partition, got {len(codebooks)} in all"
        )
    return [
        (slice(sum(sizes[:part]), sum(sizes[: part + 1])), codebooks[part * books :][:books])
        for part in range(len(sizes))
    ]


def aqlm_gemm(
    input: Tensor,
    codes: Tensor,
    codebooks: Tensor,
    scales: Tensor,
    codebook_partition_sizes: Sequence[int],
    bias: Tensor | None,
) -> Tensor:
    parts = _aqlm_parts("aqlm_gemm", codes, codebooks, codebook_partition_sizes)
    for name, each in (("scales", scales), ("bias", bias)):
        if each is not None and each.numel() != len(codes):
            raise ValueError(
                f"aqlm_gemm: `{name}` must have {len(codes)} elements, got {each.numel()}"
            )
    out = input.new_empty((*input.shape[:-1], len(codes)))
    for part, table in parts:
        ops.quantized_linear(
            out[..., part],
            input,
            codes[part],
            scales.flatten()[part],
            format="aqlm",
            table=table,
            bias=None if bias is None else bias[part],
        )
    return out


def aqlm_dequant(
    codes: Tensor, codebooks: Tensor, codebook_partition_sizes: Sequence[int]
) -> Tensor:
    """The `[n, k]` weight, before its scales."""
    parts = _aqlm_parts("aqlm_dequant", codes, codebooks, codebook_partition_sizes)
    out = codebooks.new_empty(len(codes), 8 * codes.shape[1])
    for part, table in parts:
        ops.dequantize_weight(out[part], codes[part], format="aqlm", table=table)
    return out
