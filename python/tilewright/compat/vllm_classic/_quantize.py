"""Quantisation of activations and caches."""

import math

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import choose
from tilewright.compat._scales import require_count

FP8_KINDS = {
    "auto": torch.float8_e4m3fn,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """e4m3 codes and their scale. Rows of padding are left unwritten."""
    if input.ndim != 2:
        raise ValueError(
            f"scaled_fp8_quant: `input` must have 2 dimensions, got shape {list(input.shape)}"
        )
    require_count("scaled_fp8_quant", "scale", scale, 1)
    rows, width = input.shape
    out = input.new_empty((max(rows, num_token_padding or 0), width), dtype=torch.float8_e4m3fn)
    if scale is not None:
        ops.quantize(out[:rows], input, scale, static=True)
    elif use_per_token_if_dynamic:
        scale = input.new_empty((len(out), 1), dtype=torch.float32)
        ops.quantize(
            out[:rows], input, scale[:rows], formula="divide", min_amax=1 / 512, max_amax=scale_ub
        )
    else:
        scale = (input.new_empty if input.numel() else input.new_zeros)(1, dtype=torch.float32)
        ops.quantize(out[:rows], input, scale)
    return out, scale


def scaled_int8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    azp: Tensor | None = None,
    symmetric: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """int8 codes, their scales and their zero points: static, or else one for each token."""
    if (azp is not None) != (scale is not None and not symmetric):
        raise ValueError(
            "scaled_int8_quant: `azp` must be given exactly when `scale` is and `symmetric` is "
            f"False, got {'none' if azp is None else 'a tensor'}"
        )
    require_count("scaled_int8_quant", "scale", scale, 1)
    out = input.new_empty(input.shape, dtype=torch.int8)
    if scale is not None:
        ops.quantize(out, input, scale, azp, static=True, formula="divide")
        return out, scale, azp
    shape = (math.prod(input.shape[:-1]), 1)
    scale = input.new_empty(shape, dtype=torch.float32)
    azp = None if symmetric else input.new_empty(shape, dtype=torch.int32)
    ops.quantize(out, input, scale, azp, formula="ratio" if symmetric else "divide")
    return out, scale, azp


def convert_fp8(output: Tensor, input: Tensor, scale: float = 1.0, kv_dtype: str = "fp8") -> None:
    """To a tensor of bytes, fp8(input / scale). From one, its values times `scale`."""
    kind = choose("convert_fp8", "kv_dtype", kv_dtype, FP8_KINDS)
    scales = input.new_full((1,), scale, dtype=torch.float32)
    if output.is_contiguous() and input.is_contiguous() and output.shape == input.shape:
        output, input = output.view(-1), input.view(-1)  # A cache's own rows are short.
    if output.dtype in (torch.uint8, kind):
        ops.quantize(output.view(kind), input, scales, static=True, formula="divide")
    elif input.dtype in (torch.uint8, kind):
        ops.dequantize(output, input.view(kind), scales)
    else:
        raise TypeError(
            f"convert_fp8: `output` or `input` must be uint8 or {kind}, "
            f"got {output.dtype} and {input.dtype}"
        )


def permute_cols(a: Tensor, perm: Tensor) -> Tensor:
    out = a.new_empty(a.shape)
    ops.gather_columns(out, a, perm)
    return out
