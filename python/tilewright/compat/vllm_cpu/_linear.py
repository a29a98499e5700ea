"""GEMMs on packed tensors. `is_vnni` says that a weight came from `convert_weight_packed`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, check_rank, product, to_int8
from tilewright.compat.vllm_cpu._isa_hints import check_isa_hint

_BYTE_CODES: dict[torch.dtype, ops.WeightCode] = {
    torch.int8: "int8",
    torch.float8_e4m3fn: "e4m3",
    torch.uint8: "e2m1",
}
_MIN_AMAX = 1e-7  # Of a row that a GEMM quantises for itself.


def convert_weight_packed(weight: Tensor) -> Tensor:
    """Floats, int8, e4m3, or uint8 with two MXFP4 codes in each."""
    packed = torch.empty_like(weight, memory_format=torch.contiguous_format)
    if weight.dtype in _BYTE_CODES:
        ops.repack_weight(packed, weight, code=_BYTE_CODES[weight.dtype])
    else:
        ops.pack_weight(packed, weight)
    return packed


def convert_scale_packed(scale: Tensor) -> Tensor:
    """A copy: the GEMM reads MXFP4's exponents as they are."""
    check_dtype("convert_scale_packed", "scale", scale, torch.uint8)
    return scale.clone(memory_format=torch.contiguous_format)


def convert_weight_packed_scale_zp(
    weight: Tensor, qzeros: Tensor, scales: Tensor, quant_method_4bit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, zeros and scales for `int4_scaled_mm_cpu`, from AWQ's (0) or GPTQ's (1)."""
    op = "convert_weight_packed_scale_zp"
    if quant_method_4bit not in (0, 1):
        raise ValueError(f"{op}: `quant_method_4bit` must be 0 or 1, got {quant_method_4bit}")
    check_rank(op, 3 if weight.ndim > 2 else 2, weight=weight, scales=scales)
    is_gptq = quant_method_4bit == 1
    *experts, groups, channels = scales.shape
    depth = weight.shape[-2] * (8 if is_gptq else 1)
    tiles = (*experts, -(-channels // ops.SCALE_TILE), groups, ops.SCALE_TILE)
    codes = weight.new_empty((*experts, channels, (depth + 1) // 2), dtype=torch.uint8)
    zeros_out, scales_out = codes.new_empty(tiles), scales.new_empty(tiles)
    ops.repack_weight(
        codes,
        weight,
        scales,
        qzeros,
        format="gptq" if is_gptq else "awq",
        code="uint4",
        scales_out=scales_out,
        zeros_out=zeros_out,
    )
    return codes, zeros_out, scales_out


def weight_packed_linear(mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool) -> Tensor:
    """mat1 · mat2ᵀ + bias."""
    out = mat1.new_empty(mat1.shape[:-1] + mat2.shape[:1])
    ops.linear(out, mat1, mat2, bias, layout="packed" if is_vnni else "rows")
    return out


def int8_scaled_mm_with_quant(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    """The same for an int8 `mat2`. Each row of `mat1` is rounded to int8."""
    check_dtype("int8_scaled_mm_with_quant", "mat2", mat2, torch.int8)
    x, x_scales = to_int8(mat1, min_amax=_MIN_AMAX)
    return product(
        x,
        len(mat2),
        out_dtype,
        mat2,
        scales2.flatten(),
        format="packed" if is_vnni else "rows",
        bias=bias,
        x_scales=x_scales,
    )


def check_block_size(op: str, block_size: Sequence[int] | None) -> Sequence[int]:
    """The channels and the inputs that share a scale."""
    if block_size is None or len(block_size) != 2 or min(block_size) < 1:
        raise ValueError(f"{op}: `block_size` must be two positive sizes, got {block_size}")
    return block_size


def fp8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    """The same for an e4m3 `mat2`, with a scale for each block. `mat1` is not quantised."""
    check_dtype("fp8_scaled_mm_cpu", "mat2", mat2, torch.float8_e4m3fn)
    channels_per_scale, group_size = check_block_size("fp8_scaled_mm_cpu", block_size)
    return product(
        mat1,
        len(mat2),
        out_dtype,
        mat2,
        scales2,
        format="packed" if is_vnni else "rows",
        code="e4m3",
        channels_per_scale=channels_per_scale,
        group_size=group_size,
        bias=bias,
    )


def int4_scaled_mm_cpu(
    x: Tensor, w: Tensor, w_zeros: Tensor, w_scales: Tensor, bias: Tensor | None
) -> Tensor:
    """For the results of `convert_weight_packed_scale_zp`. Each row of `x` is rounded to int8."""
    codes, x_scales = to_int8(x, min_amax=_MIN_AMAX)
    return product(
        codes,
        len(w),
        x.dtype,
        w,
        w_scales,
        w_zeros,
        format="packed",
        code="uint4",
        bias=bias,
        x_scales=x_scales,
    )


def cpu_gemm_wna16(
    input: Tensor,
    q_weight: Tensor,
    output: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    pack_factor: int,
    isa_hint: str,
) -> None:
    """output = input · w + bias, for 4-bit codes in the strips that vLLM's Python builds."""
    check_isa_hint("cpu_gemm_wna16", "isa_hint", isa_hint)
    if pack_factor != 8:
        raise ValueError(f"cpu_gemm_wna16: `pack_factor` must be 8, got {pack_factor}")
    ops.quantized_linear(
        output,
        input,
        q_weight,
        scales,
        zeros,
        format="wna16",
        code="uint4",
        groups=g_idx,
        bias=bias,
    )
