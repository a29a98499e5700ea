"""GEMMs behind a handle, which owns a packed copy of the weight."""

import itertools
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import check_dtype, product
from tilewright.compat.vllm_cpu._linear import convert_weight_packed


class _Int8Weight(NamedTuple):
    codes: Tensor
    scales: Tensor
    output_type: torch.dtype
    is_dynamic: bool
    code_sums: Tensor | None
    """For a static zero point."""


_Weight = TypeVar("_Weight", Tensor, _Int8Weight)

# A handle is never reused, so a stale one is an error and not another layer's weights.
_handles = itertools.count(1)
_weights: dict[int, Tensor | _Int8Weight] = {}


def _keep(weight: Tensor | _Int8Weight) -> int:
    handle = next(_handles)
    _weights[handle] = weight
    return handle


def _look_up(op: str, handler_tensor: Tensor, kind: type[_Weight]) -> _Weight:
    weight = _weights.get(int(handler_tensor))
    if not isinstance(weight, kind):
        rule = "live" if weight is None else "of this op's kind"
        raise ValueError(f"{op}: the handler must be {rule}, got {int(handler_tensor)}")
    return weight


def _packed_transpose(op: str, b: Tensor) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"{op}: `b` must be a matrix, got {list(b.shape)}")
    weight = b.t()
    return convert_weight_packed(weight if weight.stride(1) == 1 else weight.contiguous())


def _with_rank_of(c: Tensor, a: Tensor) -> Tensor:
    if c.ndim != a.ndim and c.ndim > 0 and c.is_contiguous():
        return c.view(c.shape[:-1].numel(), c.shape[-1])
    return c


def is_onednn_acl_supported() -> bool:
    return False


def create_onednn_mm_handler(b: Tensor, primitive_cache_size: int) -> int:
    """Packs a copy of `b` `[k, n]`. `primitive_cache_size` is a hint that has no effect."""
    check_dtype("create_onednn_mm_handler", "b", b, torch.bfloat16, torch.float16, torch.float32)
    return _keep(_packed_transpose("create_onednn_mm_handler", b))


def create_onednn_scaled_mm_handler(
    b: Tensor,
    b_scales: Tensor,
    output_type: torch.dtype,
    dynamic_act_quant: bool,
    use_azp: bool,
    primitive_cache_size: int,
) -> int:
    """The same for an int8 `b`, with one scale or one for each column."""
    op = "create_onednn_scaled_mm_handler"
    check_dtype(op, "b", b, torch.int8)
    codes = _packed_transpose(op, b)
    channels, depth = codes.shape
    if b_scales.numel() not in (1, channels):
        raise ValueError(
            f"{op}: `b_scales` must have 1 or {channels} elements, got {b_scales.numel()}"
        )
    sums = None
    if use_azp and not dynamic_act_quant:  # These stay within 2^23, so f32 holds them exactly.
        sums = product(b.new_ones(depth), channels, torch.float32, codes, format="packed").int()
    scales = b_scales.detach().flatten().clone()
    return _keep(_Int8Weight(codes, scales, output_type, dynamic_act_quant, sums))


def release_dnnl_matmul_handler(handler: int) -> None:
    if _weights.pop(handler, None) is None:
        raise ValueError(f"release_dnnl_matmul_handler: the handler must be live, got {handler}")


def onednn_mm(c: Tensor, a: Tensor, bias: Tensor | None, handler_tensor: Tensor) -> None:
    """c = a · b + bias. `c` may have any rank, with as many rows in all as `a`."""
    if torch.compiler.is_compiling():
        torch.ops.tilewright_compat.onednn_mm(c, a, bias, handler_tensor)
    else:
        _multiply(c, a, bias, handler_tensor)


def onednn_scaled_mm(
    c: Tensor,
    a: Tensor,
    a_scales: Tensor,
    azp: Tensor | None,
    azp_adj: Tensor | None,
    bias: Tensor | None,
    handler_tensor: Tensor,
) -> None:
    """c = (a - azp) · a_scales · b · b_scales + bias.

    A dynamic handler takes the column sums of b · b_scales from the f32 `azp_adj`. A static one
    has its own, and applies `azp` only if it was made with `use_azp`.
    """
    arguments = (c, a, a_scales, azp, azp_adj, bias, handler_tensor)
    if torch.compiler.is_compiling():
        torch.ops.tilewright_compat.onednn_scaled_mm(*arguments)
    else:
        _multiply_int8(*arguments)


def _multiply(c: Tensor, a: Tensor, bias: Tensor | None, handler_tensor: Tensor) -> None:
    weight = _look_up("onednn_mm", handler_tensor, Tensor)
    ops.linear(_with_rank_of(c, a), a, weight, bias, layout="packed")


def _multiply_int8(
    c: Tensor,
    a: Tensor,
    a_scales: Tensor,
    azp: Tensor | None,
    azp_adj: Tensor | None,
    bias: Tensor | None,
    handler_tensor: Tensor,
) -> None:
    op = "onednn_scaled_mm"
    weight = _look_up(op, handler_tensor, _Int8Weight)
    check_dtype(op, "c", c, weight.output_type)
    sums = weight.code_sums
    if sums is not None and azp is None:
        raise ValueError(f"{op}: `azp` must be given to a handler made with `use_azp`, got None")
    if weight.is_dynamic and azp is not None:
        if azp_adj is None:
            raise ValueError(f"{op}: `azp_adj` must come with a dynamic `azp`, got None")
        check_dtype(op, "azp_adj", azp_adj, torch.float32)
        sums = azp_adj.flatten()
    ops.quantized_linear(
        _with_rank_of(c, a),
        a,
        weight.codes,
        weight.scales,
        format="packed",
        bias=bias,
        x_scales=a_scales,
        x_zeros=None if sums is None else azp,
        weight_sums=sums,
    )


# A handle is a tensor's value, which tracing cannot see, so a graph looks it up in an op.
_torch_library = torch.library.Library("tilewright_compat", "FRAGMENT")
for _schema, _kernel in {
    "onednn_mm(Tensor(a!) c, Tensor a, Tensor? bias, Tensor handler) -> ()": _multiply,
    "onednn_scaled_mm(Tensor(a!) c, Tensor a, Tensor a_scales, Tensor? azp, Tensor? azp_adj, "
    "Tensor? bias, Tensor handler) -> ()": _multiply_int8,
}.items():
    _name = _torch_library.define(_schema)
    _torch_library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"tilewright_compat::{_name}", lambda *_: None, lib=_torch_library)
