"""ggml's CPU back end as a peer, from the shared libraries in `TILEWRIGHT_GGML_DIR`."""

import ctypes
import functools
import itertools
import os
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_F32 = 0
_CONTEXT_BYTES = 1 << 20  # For descriptions of tensors and graphs, not for data.


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_IGNORE = _Logger(lambda *_: None)  # ggml reports each weight that it repacks.

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the parameters.
    "log_set": (None, _Logger, c_void_p),
    "init": (c_void_p, _ContextOptions),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Library:
    """Has each function of `_SIGNATURES` as an attribute."""

    def __init__(self, folder: Path) -> None:
        try:  # Its symbols include those of libggml-base.so, which it loads.
            library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        except OSError as error:
            raise ValueError(f"TILEWRIGHT_GGML_DIR must hold ggml's libraries: {error}") from None
        self.functions = {
            name: ctypes.CFUNCTYPE(*types)((f"ggml_{name}", library))
            for name, types in _SIGNATURES.items()
        }
        self.log_set(_IGNORE, None)
        self.backend = self.backend_cpu_init()

    def __getattr__(self, name: str) -> Any:
        return self.functions[name]

    def buffer_types(self) -> list[int]:
        """In llama.cpp's order of preference: those that repack weights, and then plain memory."""
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), name)
        list_extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
        extras = list_extras(self.backend_get_device(self.backend))
        return [*itertools.takewhile(bool, extras), self.backend_cpu_buffer_type()]


@functools.cache
def load() -> Library | None:
    folder = os.environ.get("TILEWRIGHT_GGML_DIR")
    return Library(Path(folder)) if folder else None


class Product:
    """x · weightᵀ on copies of both, with as many threads as PyTorch has."""

    def __init__(self, ggml: Library, x: Tensor, blocks: Tensor, type_id: int) -> None:
        self._ggml = ggml
        self._shape = (len(x), len(blocks))
        for buffer_type in ggml.buffer_types():
            weights, context = self._new_context(), self._new_context()
            weight = ggml.new_tensor_2d(weights, type_id, x.shape[1], len(blocks))
            inputs = ggml.new_tensor_2d(context, _F32, x.shape[1], len(x))
            self._out = ggml.mul_mat(context, weight, inputs)
            self._allocate(weights, buffer_type)
            if ggml.backend_supports_op(ggml.backend, self._out):
                break
        self._allocate(context, ggml.backend_cpu_buffer_type())
        for tensor, values in ((weight, blocks), (inputs, x.float())):
            ggml.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)
        self._graph = ggml.new_graph(context)
        ggml.build_forward_expand(self._graph, self._out)
        ggml.backend_cpu_set_n_threads(ggml.backend, torch.get_num_threads())

    def run(self) -> None:
        self._ggml.backend_graph_compute(self._ggml.backend, self._graph)

    def result(self) -> Tensor:
        out = torch.empty(self._shape)
        self._ggml.backend_tensor_get(self._out, out.data_ptr(), 0, out.nbytes)
        return out

    def _new_context(self) -> int:
        context: int = self._ggml.init(_ContextOptions(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, self._ggml.free, context)
        return context

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self._ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        weakref.finalize(self, self._ggml.backend_buffer_free, buffer)
