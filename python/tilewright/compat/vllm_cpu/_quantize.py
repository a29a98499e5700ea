"""Quantisation of activations."""

import math
from typing import NoReturn

from torch import Tensor

from tilewright import ops
from tilewright.compat._scales import require_count


def _shaped_like(op: str, out: Tensor, input: Tensor) -> Tensor:
    if out.shape == input.shape:
        return out
    require_count(op, "out", out, input.numel())
    if not out.is_contiguous():
        raise ValueError(f"{op}: `out` must be contiguous, got strides {list(out.stride())}")
    return out.view(input.shape)


def static_scaled_int8_quant(out: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    require_count("static_scaled_int8_quant", "scale", scale, 1)
    out = _shaped_like("static_scaled_int8_quant", out, input)
    ops.quantize(out, input, scale, azp, static=True)


def dynamic_scaled_int8_quant(
    out: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None
) -> None:
    """Writes a scale for each token, and with `azp` a zero point."""
    require_count("dynamic_scaled_int8_quant", "scale", scale, math.prod(input.shape[:-1]))
    ops.quantize(_shaped_like("dynamic_scaled_int8_quant", out, input), input, scale, azp)


def _placeholder(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} takes no arguments in this op layer, and is only a placeholder: "
        "call tilewright.ops.quantize with a float8_e4m3fn `out`"
    )


def static_scaled_fp8_quant() -> None:
    _placeholder("static_scaled_fp8_quant")


def dynamic_scaled_fp8_quant() -> None:
    _placeholder("dynamic_scaled_fp8_quant")


def dynamic_per_token_scaled_fp8_quant() -> None:
    _placeholder("dynamic_per_token_scaled_fp8_quant")
