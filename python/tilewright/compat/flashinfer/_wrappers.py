"""The plan and run wrappers. Our kernels plan on the device, so a plan only keeps its arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat.flashinfer import _arguments

_BACKENDS = ("auto", "fa2", "fa3", "cudnn", "trtllm-gen")
_LISTS = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")


def _refuse_given(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{op}: `{name}` is not supported")


@dataclass(frozen=True)
class _Plan:
    lists: list[Tensor]
    """In the order of `_LISTS`."""
    query_shape: tuple[int, int]
    key_shape: tuple[int, int, int]
    value_shape: tuple[int, int, int]
    query_dtype: torch.dtype
    cache_dtype: torch.dtype
    causal: bool
    scale: float
    window: int
    soft_cap: float


class BatchPrefillWithPagedKVCacheWrapper:
    """Attention for any mix of prefill and decode. One `plan` serves every layer's `run`.

    It runs on the device of `float_workspace_buffer`, whose memory it does not use. `backend` has
    no effect. With `use_cuda_graph`, `plan` fills the four buffers, which a captured `run` reads.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        op = type(self).__name__
        _arguments.check_choice(op, "kv_layout", kv_layout, "HND", "NHD")
        _arguments.check_choice(op, "backend", backend, *_BACKENDS)
        _refuse_given(
            op,
            custom_mask_buf=custom_mask_buf,
            mask_indptr_buf=mask_indptr_buf,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs,
        )
        given = (
            qo_indptr_buf,
            paged_kv_indptr_buf,
            paged_kv_indices_buf,
            paged_kv_last_page_len_buf,
        )
        self._buffers = [each for each in given if each is not None] if use_cuda_graph else []
        if use_cuda_graph and len(self._buffers) < len(_LISTS):
            raise ValueError(f"{op}: `use_cuda_graph` needs {'_buf, '.join(_LISTS)}_buf")
        self.device = float_workspace_buffer.device
        self._layout = kv_layout
        self._plan: _Plan | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return bool(self._buffers)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: torch.dtype | str = "float16",
        kv_data_type: torch.dtype | str | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Copies the four lists. `use_fp16_qk_reduction` has no effect: sums are always f32."""
        op = "plan"
        _arguments.check_choice(op, "pos_encoding_mode", pos_encoding_mode, "NONE")
        _refuse_given(
            op,
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len or None,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens=seq_lens,
            seq_lens_q=seq_lens_q,
            block_tables=block_tables,
            max_token_per_sequence=max_token_per_sequence,
            max_sequence_kv=max_sequence_kv,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv or None,
        )
        lists = [qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len]
        self._check_lists(lists)
        plan = _Plan(
            lists=self._buffers or [torch.empty_like(each, device=self.device) for each in lists],
            query_shape=(num_qo_heads, head_dim_qk),
            key_shape=(num_kv_heads, page_size, head_dim_qk),
            value_shape=(num_kv_heads, page_size, head_dim_vo or head_dim_qk),
            query_dtype=_arguments.dtype_of(op, "q_data_type", q_data_type),
            cache_dtype=_arguments.dtype_of(op, "kv_data_type", kv_data_type or q_data_type),
            causal=causal,
            scale=head_dim_qk**-0.5 if sm_scale is None else sm_scale,
            window=_arguments.window_of(op, window_left),
            soft_cap=logits_soft_cap or 0.0,
        )
        for kept, given in zip(plan.lists, lists, strict=True):
            # A copy to the host must have arrived before a CPU kernel reads it.
            kept[: len(given)].copy_(given, non_blocking=non_blocking and kept.is_cuda)
        self._plan = plan

    def _check_lists(self, lists: list[Tensor]) -> None:
        requests = (self._buffers or lists)[3].numel()
        room = (self._buffers or lists)[2].numel()
        lengths = (requests + 1, requests + 1, min(lists[2].numel(), room), requests)
        for name, given, length in zip(_LISTS, lists, lengths, strict=True):
            if given.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"plan: `{name}` must be int32 or int64, got {given.dtype}")
            if given.shape != (length,):
                raise ValueError(
                    f"plan: `{name}` must have shape [{length}], got {list(given.shape)}"
                )

    def run(
        self,
        q: Tensor,
        paged_kv_cache: _arguments.PagedCache,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the result, and with `return_lse` also log₂ of each softmax's denominator."""
        plan = self._plan
        if plan is None:
            raise ValueError("run: call `plan` first")
        keys, values = _arguments.key_and_value_caches("run", paged_kv_cache, self._layout)
        window = plan.window if window_left is None else _arguments.window_of("run", window_left)
        for name, got, planned in (
            ("the dtype of `q`", q.dtype, plan.query_dtype),
            ("the heads of `q`", tuple(q.shape[1:]), plan.query_shape),
            ("the cache's dtype", keys.dtype, plan.cache_dtype),
            ("a key page's heads, slots and channels", tuple(keys.shape[1:]), plan.key_shape),
            ("a value page's heads, slots and channels", tuple(values.shape[1:]), plan.value_shape),
            ("`window_left`", window - 1, plan.window - 1),
        ):
            if got != planned:
                raise ValueError(f"run: {name} must be {planned}, as planned, got {got}")
        sinks, scale = self._sinks_and_scale(args, sinks, plan.scale)
        for factor in (q_scale, k_scale):
            scale *= 1.0 if factor is None else float(factor)
        if out is None:
            out = q.new_empty((*q.shape[:2], plan.value_shape[2]))
        if lse is None and return_lse:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        query_starts, page_starts, pages, last_counts = plan.lists
        ops.paged_attention(
            out,
            q,
            keys,
            values,
            pages,
            query_starts,
            last_counts,
            page_starts=page_starts,
            scale=scale,
            out_scale=1.0 if v_scale is None else float(v_scale),
            causal=plan.causal,
            window=window,
            window_behind_only=True,
            soft_cap=plan.soft_cap,
            sinks=sinks,
            log_sum_exp=lse,
            base2_log=True,
        )
        return (out, lse) if return_lse and lse is not None else out

    def _sinks_and_scale(
        self, args: tuple[Any, ...], sinks: Tensor | None, scale: float
    ) -> tuple[Tensor | None, float]:
        """As in FlashInfer, this wrapper takes no notice of `run`'s extra arguments."""
        return sinks, scale


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Its `run` takes the sinks, and a scale that replaces the plan's, after the cache.

    The arguments after `pos_encoding_mode` choose what FlashInfer compiles, and have no effect
    here: the plan's hold.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        _arguments.check_choice(type(self).__name__, "pos_encoding_mode", pos_encoding_mode, "NONE")
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            qo_indptr_buf,
            paged_kv_indptr_buf,
            paged_kv_indices_buf,
            paged_kv_last_page_len_buf,
            custom_mask_buf,
            mask_indptr_buf,
            backend,
        )

    def _sinks_and_scale(
        self, args: tuple[Any, ...], sinks: Tensor | None, scale: float
    ) -> tuple[Tensor | None, float]:
        if len(args) != 2 or sinks is not None:
            raise TypeError("run: give the sinks and then `sm_scale` after the cache, by position")
        return args[0], float(args[1])
