"""Dense GEMMs, behind a handle or on a packed tensor."""

import itertools

import torch
from torch import Tensor

from tilewright import ops

# A handle is never reused, so a stale one is an error and not another layer's weights.
_handles = itertools.count(1)
_weights: dict[int, Tensor] = {}


def _unknown_handle(op: str, handle: object) -> ValueError:
    return ValueError(f"{op}: the handler must be live, got {handle}")


def convert_weight_packed(weight: Tensor) -> Tensor:
    packed = torch.empty_like(weight, memory_format=torch.contiguous_format)
    ops.pack_weight(packed, weight)
    return packed


def weight_packed_linear(mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool) -> Tensor:
    """mat1 · mat2ᵀ + bias. `is_vnni` says that `mat2` came from `convert_weight_packed`."""
    out = mat1.new_empty(mat1.shape[:-1] + mat2.shape[:1])
    ops.linear(out, mat1, mat2, bias, layout="packed" if is_vnni else "rows")
    return out


def is_onednn_acl_supported() -> bool:
    return False


def create_onednn_mm_handler(b: Tensor, primitive_cache_size: int) -> int:
    """Packs a copy of `b` `[k, n]`. `primitive_cache_size` is a hint that has no effect."""
    if b.ndim != 2:
        raise ValueError(f"create_onednn_mm_handler: `b` must be a matrix, got {list(b.shape)}")
    weight = b.t()
    packed = convert_weight_packed(weight if weight.stride(1) == 1 else weight.contiguous())
    handle = next(_handles)
    _weights[handle] = packed
    return handle


def release_dnnl_matmul_handler(handler: int) -> None:
    if _weights.pop(handler, None) is None:
        raise _unknown_handle("release_dnnl_matmul_handler", handler)


def onednn_mm(c: Tensor, a: Tensor, bias: Tensor | None, handler_tensor: Tensor) -> None:
    """c = a · b + bias. `c` may have any rank, with as many rows in all as `a`."""
    if torch.compiler.is_compiling():
        torch.ops.tilewright_compat.onednn_mm(c, a, bias, handler_tensor)
    else:
        _multiply_by_handle(c, a, bias, handler_tensor)


def _multiply_by_handle(c: Tensor, a: Tensor, bias: Tensor | None, handler_tensor: Tensor) -> None:
    weight = _weights.get(int(handler_tensor))
    if weight is None:
        raise _unknown_handle("onednn_mm", int(handler_tensor))
    if c.ndim != a.ndim and c.ndim > 0 and c.is_contiguous():
        c = c.view(c.shape[:-1].numel(), c.shape[-1])
    ops.linear(c, a, weight, bias, layout="packed")


# A handle is a tensor's value, which tracing cannot see, so a graph looks it up in an op.
_torch_library = torch.library.Library("tilewright_compat", "FRAGMENT")
_torch_library.define("onednn_mm(Tensor(a!) c, Tensor a, Tensor? bias, Tensor handler) -> ()")
_torch_library.impl("onednn_mm", _multiply_by_handle, "CPU")
torch.library.register_fake("tilewright_compat::onednn_mm", lambda *_: None, lib=_torch_library)
