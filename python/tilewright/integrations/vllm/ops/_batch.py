"""The model runner's bookkeeping. These are not kernels: they move a few integers per request.

The runner keeps each request's state in a slot, and `slots[i]` is the slot of the batch's request
i, whose tokens are those from `starts[i]` up to `starts[i + 1]`.
"""

import numpy as np
from torch import Tensor

from tilewright import ops
from tilewright.integrations.vllm.ops._table import Array, Table, on_arrays, spread

KERNELS = Table()


def _tokens(slots: Array, starts: Array, computed: Array) -> tuple[Array, Array]:
    """Each token's slot, and its position in its request."""
    requests, offsets = spread(starts[1 : len(slots) + 1] - starts[: len(slots)])
    token_slots = slots[requests]
    return token_slots, computed[token_slots] + offsets


@KERNELS.op(
    "(Tensor block_table, Tensor(a1!) output, Tensor idx_mapping, Tensor num_blocks, "
    "SymInt num_reqs_padded) -> ()"
)
@on_arrays
def gather_block_table_cpu(table: Array, out: Array, slots: Array, used: Array, rows: int) -> None:
    requests, columns = spread(used[slots])
    out[requests, columns] = table[slots[requests], columns]
    out[len(slots) : rows] = 0


@KERNELS.op(
    "(Tensor block_table, Tensor(a1!) slot_mapping, Tensor idx_mapping, Tensor query_start_loc, "
    "Tensor positions, SymInt block_size, bool mapping_enabled, SymInt pad_slot_id) -> ()"
)
def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    page_size: int,
    enabled: bool,
    padding: int,
) -> None:
    out.fill_(padding)
    if enabled:
        starts = starts[: len(slots) + 1]
        if (slots.numpy() < 0).any():  # A dummy request's tokens get no slots.
            dummy = (slots < 0).repeat_interleave(starts.diff())
            positions = positions[: len(dummy)].masked_fill(dummy, -1)
        ops.map_slots(out, positions, table[slots], starts, page_size)


@KERNELS.op(
    "(Tensor(a0!) input_ids, Tensor(a1!) next_prefill_tokens, Tensor idx_mapping, "
    "Tensor query_start_loc, Tensor all_token_ids, Tensor prefill_len, "
    "Tensor num_computed_tokens) -> ()"
)
@on_arrays
def prepare_prefill_inputs_cpu(
    out: Array,
    upcoming: Array,
    slots: Array,
    starts: Array,
    history: Array,
    prompt_lengths: Array,
    computed: Array,
) -> None:
    """Feeds prompt tokens, and lists the ones that follow them: 0 past the prompt's end."""
    prefilling = computed < prompt_lengths
    token_slots, positions = _tokens(slots, starts, computed)
    (fed,) = prefilling[token_slots].nonzero()
    out[fed] = history[token_slots[fed], positions[fed]]

    chosen = prefilling[slots]
    slots, counts = slots[chosen], np.diff(starts[: len(chosen) + 1])[chosen]
    ahead = computed[slots] + counts + np.arange(len(upcoming))[:, None]
    inside = ahead < prompt_lengths[slots]
    upcoming[:, slots] = history[slots, ahead * inside] * inside


@KERNELS.op(
    "(SymInt num_tokens, Tensor query_start_loc, Tensor idx_mapping, Tensor num_computed_tokens, "
    "Tensor all_token_ids) -> Tensor"
)
@on_arrays
def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Array, slots: Array, computed: Array, history: Array
) -> Array:
    """The token that follows each one. A full context's last has none, and nobody reads it."""
    token_slots, positions = _tokens(slots, starts, computed)
    following = np.zeros(count, np.int64)
    last = history.shape[1] - 1
    following[: len(positions)] = history[token_slots, np.minimum(positions + 1, last)]
    return following


@KERNELS.op(
    "(Tensor idx_mapping, Tensor query_start_loc, Tensor num_computed_tokens, Tensor(a3!) pos, "
    "Tensor(a4!) seq_lens) -> ()"
)
@on_arrays
def prepare_pos_seq_lens_cpu(
    slots: Array, starts: Array, computed: Array, out: Array, lengths: Array
) -> None:
    count = len(slots)
    _, out[: starts[count]] = _tokens(slots, starts, computed)
    lengths[:count] = computed[slots] + starts[1 : count + 1] - starts[:count]
    lengths[count:] = 0


@KERNELS.op(
    "(Tensor(a0!) positions, Tensor prefill_positions, Tensor prefill_delta, Tensor idx_mapping, "
    "Tensor query_start_loc, Tensor prefill_lens, Tensor num_computed_tokens) -> ()"
)
@on_arrays
def prepare_mrope_positions_cpu(
    out: Array,
    of_prompts: Array,
    shifts: Array,
    slots: Array,
    starts: Array,
    prompt_lengths: Array,
    computed: Array,
) -> None:
    """A prompt has a stored position on each axis. Later tokens count on from a shifted one."""
    token_slots, positions = _tokens(slots, starts, computed)
    in_prompt = positions < prompt_lengths[token_slots]
    stored = of_prompts[
        token_slots * len(out) + np.arange(len(out))[:, None], positions * in_prompt
    ]
    out[:, : len(positions)] = np.where(in_prompt, stored, positions + shifts[token_slots])


@KERNELS.op(
    "(Tensor(a0!) input_ids, Tensor idx_mapping, Tensor last_sampled_tokens, "
    "Tensor query_start_loc, Tensor seq_lens, Tensor prefill_len, Tensor draft_tokens, "
    "Tensor cu_num_logits, SymInt num_logits, SymInt num_new_sampled_tokens) -> Tensor"
)
@on_arrays
def combine_sampled_and_draft_tokens_cpu(
    out: Array,
    slots: Array,
    last_sampled: Array,
    starts: Array,
    lengths: Array,
    prompt_lengths: Array,
    drafts: Array,
    logit_starts: Array,
    _: int,
    sampled_count: int,
) -> Array:
    """Feeds decoding requests their last token and drafts. Returns which tokens need logits."""
    count = len(slots)
    wanted = logit_starts[1 : count + 1] - logit_starts[:count]
    firsts = starts[1 : count + 1] - wanted
    generated = lengths[:count] - prompt_lengths[slots]
    if sampled_count:
        chosen = generated >= wanted
        out[firsts[chosen]] = last_sampled.reshape(-1)[slots[chosen]]
    if drafts.size:
        requests, ranks = spread((wanted - sampled_count) * (generated > 0))
        out[firsts[requests] + sampled_count + ranks] = drafts[slots[requests], ranks]
    requests, ranks = spread(wanted)
    indices: Array = firsts[requests] + ranks
    return indices


@KERNELS.op(
    "(Tensor idx_mapping, Tensor(a1!) num_computed_tokens, Tensor(a2!) last_sampled_tokens, "
    "Tensor(a3!)? output_bin_counts, Tensor sampled_tokens, Tensor num_sampled, "
    "Tensor num_rejected, Tensor? query_start_loc, Tensor(a8!) all_token_ids, "
    "Tensor(a9!) total_len) -> ()"
)
@on_arrays
def post_update_cpu(
    slots: Array,
    computed: Array,
    last_sampled: Array,
    token_counts: Array | None,
    sampled: Array,
    sampled_counts: Array,
    rejected_counts: Array,
    starts: Array | None,
    history: Array,
    lengths: Array,
) -> None:
    """Appends the sampled tokens to their requests. A negative slot is a request that has gone."""
    (live,) = (slots >= 0).nonzero()
    slots, counts = slots[live], sampled_counts[live]
    requests, ranks = spread(counts)
    tokens, token_slots = sampled[live[requests], ranks], slots[requests]
    history[token_slots, lengths[token_slots] + ranks] = tokens
    if token_counts is not None:
        np.add.at(token_counts, (token_slots, tokens), 1)
    is_last = ranks + 1 == counts[requests]
    last_sampled[token_slots[is_last], 0] = tokens[is_last]
    lengths[slots] += counts
    fed = 0 if starts is None else starts[live + 1] - starts[live]
    computed[slots] += fed - rejected_counts[live]
