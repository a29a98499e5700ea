"""The call behind both trtllm entry points."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat.flashinfer import _arguments
from tilewright.compat.flashinfer.utils import FP4Tensor

Output = Tensor | FP4Tensor


def make_output(
    op: str,
    query: Tensor,
    out: Output | None,
    out_dtype: torch.dtype | str | None,
    o_sf_scale: float | None,
    o_sf_vec_size: int | None,
) -> Output:
    """What the entry point returns: `out`, or a new tensor."""
    if query.ndim != 3:
        raise ValueError(f"{op}: `query` must have 3 dimensions, got shape {list(query.shape)}")
    if out_dtype is not None and out_dtype != "nvfp4":
        out_dtype = _arguments.dtype_of(op, "out_dtype", out_dtype)
    if out is not None and out_dtype not in (None, out.dtype):
        raise ValueError(f"{op}: `out` must have the dtype {out_dtype}, got {out.dtype}")
    if isinstance(out, FP4Tensor) or isinstance(out_dtype, str):
        _check_nvfp4(op, query, o_sf_scale, o_sf_vec_size)
        if isinstance(out, FP4Tensor):
            return FP4Tensor(out.data, out.scale, out.scale_start_index, query.shape)
        return _new_nvfp4(query)
    if o_sf_scale is not None or o_sf_vec_size is not None:
        raise ValueError(f"{op}: `o_sf_scale` and `o_sf_vec_size` are for NVFP4 output only")
    return query.new_empty(query.shape, dtype=out_dtype) if out is None else out


def _check_nvfp4(op: str, query: Tensor, scale: float | None, block: int | None) -> None:
    if query.dtype is not torch.float8_e4m3fn:
        raise ValueError(f"{op}: NVFP4 output needs a float8_e4m3fn `query`, got {query.dtype}")
    if scale is None:
        raise ValueError(f"{op}: NVFP4 output needs `o_sf_scale`")
    if block not in (None, 16):
        raise ValueError(f"{op}: `o_sf_vec_size` must be None or 16, got {block}")


def _new_nvfp4(query: Tensor) -> FP4Tensor:
    tokens, heads, size = query.shape
    data = query.new_empty((tokens, heads, (size + 1) // 2), dtype=torch.uint8)
    # Zeros, because a GEMM reads the padding.
    scale = query.new_zeros((-(-tokens // 128) * 128, -(-heads * size // 64) * 4))
    return FP4Tensor(data, scale, 0, query.shape)


def _number_and_factor(scale: float | Tensor) -> tuple[float, Tensor | None]:
    return (1.0, scale) if isinstance(scale, Tensor) else (scale, None)


def attend(
    op: str,
    out: Output,
    query: Tensor,
    kv_cache: _arguments.PagedCache,
    kv_layout: str,
    block_tables: Tensor,
    query_starts: Tensor | None,
    seq_lens: Tensor,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    window_left: int,
    sinks: Tensor | None,
    o_sf_scale: float | None,
) -> Output:
    scale, scale_factor = _number_and_factor(bmm1_scale)
    out_scale, out_scale_factor = _number_and_factor(bmm2_scale)
    data, block_scales, first_scale_row = (
        (out.data, out.scale, out.scale_start_index)
        if isinstance(out, FP4Tensor)
        else (out, None, 0)
    )
    keys, values = _arguments.key_and_value_caches(op, kv_cache, kv_layout)
    ops.paged_attention(
        data,
        query,
        keys,
        values,
        block_tables,
        query_starts,
        _arguments.signed(seq_lens),
        scale=scale,
        scale_factor=scale_factor,
        out_scale=out_scale,
        out_scale_factor=out_scale_factor,
        window=_arguments.window_of(op, window_left),
        sinks=sinks,
        block_scales=block_scales,
        global_scale=1.0 if o_sf_scale is None else float(o_sf_scale),
        first_scale_row=first_scale_row,
    )
    return out
