"""The weights of linear layers, packed, behind one call whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewright import ops


class Matrix(ABC):
    channels: int

    @abstractmethod
    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        activation: ops.Activation = "identity",
        gate: ops.Gate = "none",
        residual: Tensor | None = None,
    ) -> None:
        """As `ops.linear`."""

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self.channels))
        self.multiply(out, x if x.stride(-1) == 1 else x.contiguous(), bias)
        return out


class FloatMatrix(Matrix):
    def __init__(self, weight: Tensor) -> None:
        self.channels = len(weight)
        self.packed = weight.new_empty(weight.shape)
        ops.pack_weight(self.packed, weight.detach().contiguous())

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        activation: ops.Activation = "identity",
        gate: ops.Gate = "none",
        residual: Tensor | None = None,
    ) -> None:
        ops.linear(
            out,
            x,
            self.packed,
            bias,
            layout="packed",
            activation=activation,
            gate=gate,
            residual=residual,
        )


class Codes(NamedTuple):
    """A weight, in the terms of docs/weights.md."""

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    code: ops.WeightCode = "int8"
    format: ops.WeightFormat = "rows"
    group_size: int = 0
    channels_per_scale: int = 0
    global_scale: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        """With `change` applied to each of its tensors."""
        parts: list[Any] = [change(each) if isinstance(each, Tensor) else each for each in self]
        return Codes(*parts)

    def packed(self) -> "Codes":
        """From `rows` or `awq`, with any strides. The result shares no memory with this."""
        rows = self.codes.contiguous()
        if self.scales is None:
            return self._replace(codes=FloatMatrix(rows).packed, format="packed")
        by_channel = self.scales.T if self.format == "awq" else self.scales
        channels = len(by_channel) if self.format == "awq" else len(rows)
        codes = rows.new_empty((channels, rows.numel() // channels))
        factor = None if self.global_scale is None else self.global_scale.clone()
        if self.channels_per_scale or self.scales.ndim < 2:  # Tiles would repeat these scales.
            ops.repack_weight(codes, rows, code=self.code)
            scales, zeros = self.scales.clone(), None if self.zeros is None else self.zeros.clone()
        else:
            tiles = (-(-channels // ops.SCALE_TILE), by_channel.shape[1], ops.SCALE_TILE)
            scales = self.scales.new_empty(tiles)
            zeros = None if self.zeros is None else codes.new_empty(tiles, dtype=torch.uint8)
            ops.repack_weight(
                codes,
                rows,
                self.scales,
                self.zeros,
                format=self.format,
                code=self.code,
                group_size=self.group_size,
                scales_out=scales,
                zeros_out=zeros,
            )
        return self._replace(
            codes=codes, scales=scales, zeros=zeros, format="packed", global_scale=factor
        )


class Int8Input(NamedTuple):
    """How a W8A8 layer quantises x."""

    scale: Tensor | None
    """None finds one for each row."""
    zero: Tensor | None
    weight_sums: Tensor | None
    """Of each channel's codes, if x has zero points."""

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        codes, scales, zeros = x.new_empty(x.shape, dtype=torch.int8), self.scale, self.zero
        if scales is None:
            scales = x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)
            if self.weight_sums is not None:
                zeros = torch.empty_like(scales, dtype=torch.int32)
        ops.quantize(codes, x, scales, zeros, static=self.scale is not None)
        return codes, scales, zeros


class QuantizedMatrix(Matrix):
    def __init__(self, weight: Codes, int8_input: Int8Input | None = None) -> None:
        self.channels = len(weight.codes)
        self.weight = weight
        self._int8_input = int8_input

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        activation: ops.Activation = "identity",
        gate: ops.Gate = "none",
        residual: Tensor | None = None,
    ) -> None:
        weight, x_scales, x_zeros, sums = self.weight, None, None, None
        if self._int8_input is not None:
            x, x_scales, x_zeros = self._int8_input.quantize(x)
            sums = self._int8_input.weight_sums
        ops.quantized_linear(
            out,
            x,
            weight.codes,
            weight.scales,
            weight.zeros,
            format=weight.format,
            code=weight.code,
            group_size=weight.group_size,
            channels_per_scale=weight.channels_per_scale,
            global_scale=weight.global_scale,
            bias=bias,
            x_scales=x_scales,
            x_zeros=x_zeros,
            weight_sums=sums,
            activation=activation,
            gate=gate,
            residual=residual,
        )


Weights = Literal["int8", "fp8", "int4"]

_INT4_GROUP = 32


def quantize_weight(weight: Tensor, kind: Weights) -> Codes:
    """Rounds to nearest: 8 bits with a scale for each channel, or 4 in groups with zeros."""
    weight = weight.detach().contiguous()
    channels, depth = weight.shape
    if kind != "int4":
        dtype = torch.int8 if kind == "int8" else torch.float8_e4m3fn
        codes = torch.empty_like(weight, dtype=dtype)
        scales = weight.new_empty(channels, dtype=torch.float32)
        ops.quantize(codes, weight, scales)
        return Codes(codes, scales, code="int8" if kind == "int8" else "e4m3")
    codes = weight.new_empty((channels, (depth + 1) // 2), dtype=torch.uint8)
    # Codes are chosen for the rounded scale, so its 16 bits cost no accuracy.
    dtype = torch.float16 if weight.dtype is torch.float16 else torch.bfloat16
    scales = weight.new_empty((channels, -(-depth // _INT4_GROUP)), dtype=dtype)
    zeros = torch.empty_like(scales, dtype=torch.uint8)
    ops.quantize(codes, weight, scales, zeros, group_size=_INT4_GROUP)
    return Codes(codes, scales, zeros, "uint4", group_size=_INT4_GROUP)
