"""What the adapters of quantised GEMMs share."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright import ops

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def product(x: Tensor, channels: int, dtype: torch.dtype, *weight: Any, **options: Any) -> Tensor:
    """`ops.quantized_linear` into a new `[..., channels]` tensor."""
    out = x.new_empty((*x.shape[:-1], channels), dtype=dtype)
    ops.quantized_linear(out, x, *weight, **options)
    return out


def to_int8(x: Tensor, groups: int = 1, min_amax: float = 0.0) -> tuple[Tensor, Tensor]:
    """The codes of x, and their `[rows, groups]` scales."""
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty((x.shape[:-1].numel(), groups), dtype=torch.float32)
    ops.quantize(codes, x, scales, formula="divide", min_amax=min_amax)
    return codes, scales


def check_rank(op: str, rank: int, **tensors: Tensor) -> None:
    """For the tensors whose sizes an adapter reads."""
    for name, tensor in tensors.items():
        if tensor.ndim != rank:
            raise ValueError(
                f"{op}: `{name}` must have {rank} dimensions, got shape {list(tensor.shape)}"
            )


def check_shape(op: str, shape: tuple[int, ...], **tensors: Tensor) -> None:
    """For tensors of which the native op would accept other shapes too."""
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(
                f"{op}: `{name}` must have shape {list(shape)}, got {list(tensor.shape)}"
            )


def check_dtype(op: str, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    """For tensors to which the native op would give another meaning in another dtype."""
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"{op}: `{name}` must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}"
        )


def choose(op: str, name: str, key: _Key, meanings: Mapping[_Key, _Value]) -> _Value:
    """What a mode means."""
    if key not in meanings:
        raise ValueError(
            f"{op}: `{name}` must be one of {', '.join(map(str, meanings))}, got {key!r}"
        )
    return meanings[key]
