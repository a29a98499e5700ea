"""The model runner's integer ops, against a loop over requests."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright.integrations.vllm.ops  # noqa: F401
from harness import seeds

C = torch.ops._C
SLOTS, LONGEST = 6, 24


def integers(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


@st.composite
def batches(draw):
    """Requests in shuffled slots, each in its prompt or past it."""
    torch.manual_seed(draw(seeds))
    slots = torch.randperm(SLOTS)[: draw(st.integers(1, SLOTS))]
    counts = integers(1, 5, len(slots))
    starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    computed = integers(0, 12, SLOTS)
    return SimpleNamespace(
        slots=slots,
        starts=starts,
        computed=computed,
        prompts=integers(1, 12, SLOTS),
        history=integers(1, 50, SLOTS, LONGEST),
        tokens=[
            (int(slot), int(computed[slot]) + offset)
            for slot, count in zip(slots, counts, strict=True)
            for offset in range(count)
        ],
    )


@given(batches())
def test_positions_pages_and_slots(b):
    positions, lengths = torch.full((30,), -7), integers(1, 9, 8)
    C.prepare_pos_seq_lens_cpu(b.slots, b.starts, b.computed, positions, lengths)
    count = len(b.tokens)
    assert positions.tolist() == [position for _, position in b.tokens] + [-7] * (30 - count)
    ends = [b.tokens[end - 1][1] + 1 for end in b.starts[1:]]
    assert lengths.tolist() == ends + [0] * (8 - len(ends))

    table, used, gathered = integers(1, 99, SLOTS, 4), integers(0, 5, SLOTS), integers(-1, 0, 9, 4)
    C.gather_block_table_cpu(table, gathered, b.slots, used, 8)
    rows = [table[slot, : used[slot]].tolist() + [-1] * (4 - used[slot]) for slot in b.slots]
    assert gathered.tolist() == rows + [[0] * 4] * (8 - len(rows)) + [[-1] * 4]

    mapped = torch.zeros(30, dtype=torch.int64)
    C.compute_slot_mapping_cpu(table, mapped, b.slots, b.starts, positions[:count], 4, True, -1)
    expected = [int(table[slot, at // 4]) * 4 + at % 4 for slot, at in b.tokens]
    assert mapped.tolist() == expected + [-1] * (30 - count)


def test_a_dummy_request_gets_no_slots():
    table, out = torch.tensor([[2, 3], [10, 11]], dtype=torch.int32), torch.zeros(6).long()
    requests, starts = torch.tensor([1, -1, 0]), torch.tensor([0, 2, 4, 5], dtype=torch.int32)
    positions = torch.tensor([0, 4, 100, 101, 8])
    C.compute_slot_mapping_cpu(table, out, requests, starts, positions, 8, True, -1)
    assert out.tolist() == [80, 84, -1, -1, 24, -1]


@given(batches())
def test_prompt_tokens(b):
    fed, upcoming = integers(-1, 0, len(b.tokens)), integers(-1, 0, 2, SLOTS)
    C.prepare_prefill_inputs_cpu(fed, upcoming, b.slots, b.starts, b.history, b.prompts, b.computed)
    prefills = b.computed < b.prompts
    assert fed.tolist() == [b.history[slot, at] if prefills[slot] else -1 for slot, at in b.tokens]
    expected = [[-1, -1]] * SLOTS
    for slot, last in (b.tokens[end - 1] for end in b.starts[1:]):
        if prefills[slot]:
            expected[slot] = [*b.history[slot, last + 1 : b.prompts[slot]].tolist(), 0, 0][:2]
    assert upcoming.T.tolist() == expected

    following = C.get_prompt_logprobs_token_ids_cpu(
        len(fed), b.starts, b.slots, b.computed, b.history
    )
    assert following.tolist() == [b.history[slot, at + 1] for slot, at in b.tokens]


@given(batches())
def test_positions_on_three_axes(b):
    stored, shifts = integers(0, 99, SLOTS * 3, LONGEST), integers(-5, 5, SLOTS)
    out = torch.zeros(3, len(b.tokens), dtype=torch.int64)
    C.prepare_mrope_positions_cpu(out, stored, shifts, b.slots, b.starts, b.prompts, b.computed)
    assert out.T.tolist() == [
        stored[3 * slot : 3 * slot + 3, at].tolist()
        if at < b.prompts[slot]
        else [at + shifts[slot]] * 3
        for slot, at in b.tokens
    ]


@pytest.mark.parametrize("drafts", [0, 2])
def test_decoding_requests_are_fed_their_last_token_and_drafts(drafts):
    wanted = 1 + drafts
    slots, starts = torch.tensor([2, 0]), torch.tensor([0, 4, 4 + wanted], dtype=torch.int32)
    fed, last = integers(-1, 0, 4 + wanted), torch.tensor([[10], [11], [12]])
    lengths, prompts = torch.tensor([4, 5 + wanted]).int(), torch.tensor([5, 0, 6]).int()
    proposed = torch.arange(20, 26).view(3, 2)[:, :drafts]
    logit_starts = torch.tensor([0, 1, 1 + wanted]).int()
    indices = C.combine_sampled_and_draft_tokens_cpu(
        fed, slots, last, starts, lengths, prompts, proposed, logit_starts, 1 + wanted, 1
    )
    assert fed.tolist() == [-1] * 4 + [10, 20, 21][:wanted]
    assert indices.tolist() == list(range(3, 4 + wanted))


@given(batches())
def test_sampled_tokens_are_appended(b):
    count = len(b.slots)
    slots = b.slots.where(torch.rand(count) < 0.8, -1)
    sampled, kept, rejected = (
        torch.randint(4, (count, 3)),
        integers(0, 4, count),
        integers(0, 2, count),
    )
    state = [b.computed, torch.full((SLOTS, 1), -1), integers(0, 3, SLOTS, 4), b.history, b.prompts]
    computed, last, tally, history, lengths = expected = [each.clone() for each in state]
    for request, slot in enumerate(slots):
        if slot >= 0:
            for token in sampled[request, : kept[request]]:
                history[slot, lengths[slot]] = last[slot] = token
                tally[slot, token] += 1
                lengths[slot] += 1
            computed[slot] += b.starts[request + 1] - b.starts[request] - rejected[request]
    C.post_update_cpu(slots, *state[:3], sampled, kept, rejected, b.starts, *state[3:])
    assert all(map(torch.equal, state, expected))
