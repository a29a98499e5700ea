"""`flashinfer.decode`."""

import torch
from torch import Tensor

from tilewright.compat.flashinfer import _arguments, _trtllm

__all__ = ["trtllm_batch_decode_with_kv_cache"]


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: _arguments.PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    window_left: int = -1,
    out: _trtllm.Output | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
) -> _trtllm.Output:
    """Causal attention for `q_len_per_req` queries of each request.

    `workspace_buffer`, `max_seq_len`, `enable_pdl` and `backend` have no effect.
    """
    op = "trtllm_batch_decode_with_kv_cache"
    _arguments.check_choice(op, "backend", backend, "auto", "trtllm-gen", "xqa")
    result = _trtllm.make_output(op, query, out, out_dtype, o_sf_scale, o_sf_vec_size)
    each = 1 if q_len_per_req is None else q_len_per_req
    if query.shape[0] != each * seq_lens.numel():
        raise ValueError(
            f"{op}: `query` must have {each} tokens for each of {seq_lens.numel()} requests, "
            f"got {query.shape[0]}"
        )
    pages = (kv_cache, kv_layout, block_tables)
    scales = (bmm1_scale, bmm2_scale)
    return _trtllm.attend(
        op, result, query, *pages, None, seq_lens, *scales, window_left, sinks, o_sf_scale
    )
