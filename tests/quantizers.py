"""`quantize` in plain float64, rounded to f32 wherever its contract names an operation."""

import math
from typing import NamedTuple

import torch

from references import exact

E4M3, E5M2, INT8, UINT4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8
# The lowest code, the highest, and the zero if none is given.
RANGES = {INT8: (-128, 127, 0), UINT4: (0, 15, 8), E4M3: (-448, 448, 0), E5M2: (-57344, 57344, 0)}
ZERO_DTYPES = {INT8: torch.int32, UINT4: torch.uint8}


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def _f32(values):
    return values.float().double()


def _spread(table, width, group_size):
    """A value for each element of `[rows, width]`, from one for each group."""
    table = exact(table).reshape(len(table) if table.ndim else 1, -1)
    size = group_size or math.ceil(width / table.shape[1])
    return table[:, torch.arange(width) // size]


def codes_of(x, code, scales, zeros=None, group_size=0, formula="reciprocal", amax=None):
    lowest, highest, middle = RANGES[code]
    width = x.shape[-1]
    rows, scale = exact(x).reshape(-1, width), _spread(scales, width, group_size)
    zero = middle if zeros is None else _spread(zeros, width, group_size)
    if formula == "divide":
        scaled = _f32(rows / scale)
    elif formula == "ratio":
        scaled = _f32(rows * _f32((highest - middle) / _spread(amax, width, group_size)))
    else:
        scaled = _f32(rows * _f32(1 / scale))
    scaled = torch.where(scale.abs() < 2**-126, rows * 0, scaled)
    if code not in ZERO_DTYPES:
        return scaled.clamp(lowest, highest).float().to(code).view(x.shape)
    rounded = scaled.round() + zero if formula == "divide" else _f32(scaled + zero).round()
    codes = rounded.nan_to_num(lowest).clamp(lowest, highest).to(code).view(x.shape)
    if code is INT8:
        return codes
    codes = torch.nn.functional.pad(codes, (0, width % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def quantize(
    x,
    code,
    shape,
    asymmetric=False,
    scale_dtype=torch.float32,
    group_size=0,
    formula="reciprocal",
    min_amax=0.0,
    max_amax=None,
):
    """With dynamic scales of `shape`."""
    lowest, highest, middle = RANGES[code]
    rows = exact(x).reshape((1, -1) if math.prod(shape) == 1 else (-1, x.shape[-1]))
    per_row = math.prod(shape) // len(rows)
    groups = rows.split((group_size if per_row > 1 else 0) or math.ceil(rows.shape[1] / per_row), 1)
    low = torch.stack([each.where(each == each, math.inf).amin(1) for each in groups], 1)
    high = torch.stack([each.where(each == each, -math.inf).amax(1) for each in groups], 1)
    amax, zeros = torch.maximum(-low, high), None
    if asymmetric:
        takes_zero = (_f32(high - low) <= amax * 2**-13) | (code is UINT4)
        low = torch.where(takes_zero, low.clamp(max=0), low)
        high = torch.where(takes_zero, high.clamp(min=0), high)
        scales = (_f32(high - low) / (highest - lowest)).float().to(scale_dtype)
        zeros = _f32(lowest - _f32(low / exact(scales)).where(exact(scales) >= 2**-126, 0)).round()
        zeros = zeros.clamp(max=15 if code is UINT4 else 2**22).to(ZERO_DTYPES[code]).view(shape)
    else:
        amax = amax.clamp(max=math.inf if max_amax is None else float(max_amax))
        amax = _f32(amax.clamp(min=min_amax)).abs()
        scales = (amax / (highest - middle)).float().to(scale_dtype)
    scales = scales.view(shape)
    return Quantized(codes_of(x, code, scales, zeros, group_size, formula, amax), scales, zeros)


def dequantize(codes, scales, zeros=None, group_size=0, width=None):
    middle = RANGES[codes.dtype][2]
    if codes.dtype is UINT4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)[..., :width]
    width = codes.shape[-1]
    zero = middle if zeros is None else _spread(zeros, width, group_size)
    values = (exact(codes).reshape(-1, width) - zero) * _spread(scales, width, group_size)
    return values.view(codes.shape)
