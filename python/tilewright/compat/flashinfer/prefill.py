"""`flashinfer.prefill`."""

import torch
from torch import Tensor

from tilewright.compat.flashinfer import _arguments, _trtllm
from tilewright.compat.flashinfer._wrappers import BatchPrefillWithPagedKVCacheWrapper

__all__ = ["BatchPrefillWithPagedKVCacheWrapper", "trtllm_batch_context_with_kv_cache"]


def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: _arguments.PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: _trtllm.Output | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
) -> _trtllm.Output:
    """Causal attention for the first `batch_size` requests, with any number of queries each.

    `workspace_buffer`, the maximum lengths, `cum_seq_lens_kv` and `enable_pdl` have no effect.
    """
    op = "trtllm_batch_context_with_kv_cache"
    result = _trtllm.make_output(op, query, out, out_dtype, o_sf_scale, o_sf_vec_size)
    if not 0 <= batch_size <= seq_lens.numel():
        raise ValueError(
            f"{op}: `batch_size` must be 0 to the {seq_lens.numel()} entries of `seq_lens`, "
            f"got {batch_size}"
        )
    pages = (kv_cache, kv_layout, block_tables)
    lengths = (_arguments.signed(cum_seq_lens_q[: batch_size + 1]), seq_lens[:batch_size])
    scales = (bmm1_scale, bmm2_scale)
    return _trtllm.attend(
        op, result, query, *pages, *lengths, *scales, window_left, sinks, o_sf_scale
    )
