"""What a runner asks between steps, and about its device."""

from torch import Tensor

from tilewright import ops, runtime
from tilewright.compat._quantized import check_shape

_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


def _sampled(op: str, num_queries: int, ids: Tensor, num_seqs: int, **rows: Tensor) -> Tensor:
    if not 0 <= num_queries <= num_seqs:
        raise ValueError(f"{op}: `num_queries` must be 0 to {num_seqs}, got {num_queries}")
    check_shape(op, (num_seqs,), **rows)
    check_shape(op, (num_queries, 1), sampled_token_ids=ids)
    return ids[:, 0]


def advance_step_flashattn(
    num_seqs: int,
    num_queries: int,
    block_size: int,
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
) -> None:
    op, rows = "advance_step_flashattn", {"input_tokens": input_tokens, "seq_lens": seq_lens}
    sampled = _sampled(op, num_queries, sampled_token_ids, num_seqs, **rows)
    outputs = (input_tokens, input_positions, slot_mapping, seq_lens[:num_queries])
    ops.advance_requests(*outputs, sampled, block_tables, block_size)


def advance_step_flashinfer(
    num_seqs: int,
    num_queries: int,
    block_size: int,
    input_tokens: Tensor,
    sampled_token_ids: Tensor,
    input_positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    block_tables: Tensor,
    paged_kv_indices: Tensor,
    paged_kv_indptr: Tensor,
    paged_kv_last_page_len: Tensor,
    block_table_bound: Tensor,
) -> None:
    """Unlike `advance_step_flashattn`, it leaves the rows after the queries alone."""
    op, rows = "advance_step_flashinfer", {"input_tokens": input_tokens, "seq_lens": seq_lens}
    sampled = _sampled(op, num_queries, sampled_token_ids, num_seqs, **rows)
    ops.advance_requests(
        input_tokens[:num_queries],
        input_positions[:num_queries],
        slot_mapping[:num_queries],
        seq_lens[:num_queries],
        sampled,
        block_tables,
        block_size,
        pages=paged_kv_indices,
        page_starts=paged_kv_indptr[: num_seqs + 1],
        page_counts=block_table_bound[:num_queries],
        last_counts=paged_kv_last_page_len[:num_queries],
    )


def get_device_attribute(attribute: int, device: int) -> int:
    return runtime.cuda_attribute(attribute, device)


def get_max_shared_memory_per_block_device_attribute(device: int) -> int:
    return runtime.cuda_attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
