"""Collects ops beside their schemas."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


class Table(dict[str, Callable[..., Any]]):
    def op(self, signature: str) -> Callable[[_Kernel], _Kernel]:
        """`signature` is the schema, less the function's name."""

        def add(kernel: _Kernel) -> _Kernel:
            self[kernel.__name__ + signature] = kernel
            return kernel

        return add


def on_arrays(function: Callable[..., Array | None]) -> Callable[..., Tensor | None]:
    """Passes tensors as NumPy views, on which a small operation costs a tenth as much."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Tensor | None:
        result = function(
            *(each.numpy() if isinstance(each, Tensor) else each for each in arguments)
        )
        return None if result is None else torch.from_numpy(result)

    return call


def spread(counts: Array) -> tuple[Array, Array]:
    """For `counts[i]` items of each owner i, in turn: every item's owner, and its rank there."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
