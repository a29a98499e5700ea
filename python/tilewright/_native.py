"""Loads the compiled library."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

# PyTorch goes first, so that the library binds to the OpenMP runtime that PyTorch brings.
import torch  # noqa: F401
import tvm_ffi

_library = tvm_ffi.load_module(str(files("tilewright") / "lib" / "libtilewright_ffi.so"))


def function(name: str) -> Callable[..., Any]:
    """An entry of src/bindings/table.cpp. It takes every argument, by position."""
    found: Callable[..., Any] = _library[name]
    return found
