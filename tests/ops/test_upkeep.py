import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import assert_same_bits, at_thread_counts, each_device, is_poison, refused, seeds
from quantized import random_bytes
from tilewright import ops

INTEGERS = [torch.int32, torch.int64]
# Bytes that allow each width of word, and pages larger than one thread's or block's share.
PAGE_BYTES = st.sampled_from([1, 7, 20, 48, 1000, 4096, 70000])


def random_caches(memory, pages, sizes):
    """Every other one has its pages spaced out, as half of a `[pages, 2, ...]` tensor does."""
    return [memory.put(random_bytes(pages, 1 + i % 2, size))[:, -1] for i, size in enumerate(sizes)]


@each_device
@given(seed=seeds, sizes=st.lists(PAGE_BYTES, max_size=4), dtype=st.sampled_from(INTEGERS))
def test_copying_within_caches(anywhere, seed, sizes, dtype):
    torch.manual_seed(seed)
    caches, order = random_caches(anywhere, 9, sizes), torch.randperm(9)
    pairs = torch.stack([order[torch.randint(3, (5,))], order[4:]]).T[: seed % 6]
    expected = [cache.index_copy(0, pairs[:, 1], cache[pairs[:, 0]]) for cache in caches]
    ops.copy_pages(caches, pairs.to(dtype))
    for cache, wanted in zip(caches, expected, strict=True):
        assert torch.equal(cache, wanted)


@each_device
def test_copying_bytes_between_more_caches_and_pages_than_a_launch_takes(anywhere):
    sources, caches = random_bytes(170, 40, 16), anywhere.poisoned((170, 700, 2, 4), torch.float16)
    pairs = torch.stack([torch.randint(40, (600,)), torch.randperm(699)[:600]], 1)
    ops.copy_pages(caches.unbind(), pairs, sources=sources.unbind())
    assert torch.equal(caches.view(torch.uint8).flatten(2)[:, pairs[:, 1]], sources[:, pairs[:, 0]])
    assert is_poison(caches[:, 699])


@each_device
def test_pages_may_be_transposed_views(anywhere):
    source, cache = anywhere.random((2, 4, 16, 3, 8), torch.bfloat16).transpose(2, 3)
    ops.copy_pages([cache], torch.tensor([[1, 3]]), sources=[source])
    assert_same_bits(cache[3], source[1])


def test_the_last_of_equal_destinations_wins_at_any_thread_count(cpu):
    source = random_bytes(50, 40000)
    pairs = torch.stack([torch.arange(50), torch.arange(50) % 3], 1)

    def copy():
        cache = cpu.poisoned((3, 40000), torch.uint8)
        ops.copy_pages([cache], pairs, sources=[source])
        return cache

    assert torch.equal(at_thread_counts(copy), source[[48, 49, 47]])


def check_transposing(memory, rows, columns, cells, pages):
    caches = random_caches(memory, 4, [rows * columns * cell for cell in cells])
    expected = [cache.clone() for cache in caches]
    for cache in expected:
        cache[pages] = cache.view(4, rows, columns, -1)[pages].transpose(1, 2).flatten(1)
    ops.transpose_pages(caches, pages, rows, columns)
    for cache, wanted in zip(caches, expected, strict=True):
        assert torch.equal(cache, wanted)


@each_device
@given(
    seed=seeds,
    rows=st.integers(1, 9),
    columns=st.integers(1, 40),
    cells=st.lists(st.sampled_from([1, 6, 12, 48, 256, 1040]), max_size=3),
)
def test_transposing(anywhere, seed, rows, columns, cells):
    torch.manual_seed(seed)
    check_transposing(anywhere, rows, columns, cells, torch.randperm(4)[: seed % 5])


@each_device
@pytest.mark.parametrize(
    "shape", [(4, 128, 512), (16, 256, 32), (100, 200, 16), (256, 512, 2)], ids=str
)
def test_transposing_pages_that_outgrow_shared_memory(anywhere, shape):
    check_transposing(anywhere, *shape[:2], shape[2:], torch.tensor([3, 0]))


def test_bad_pages_change_nothing():
    caches, other = list(random_bytes(3, 4, 2, 6)), random_bytes(4, 2, 6)
    pair = torch.tensor([[0, 1]])
    for message, pairs, sources in [
        ("`pairs` must be 0 or more and below 4, got 4 at index 1", [[0, 1], [2, 4]], None),
        ("`pairs` must be 0 or more and below 4, got -1", [[-1, 1]], None),
        ("`pairs` must be 0 or more and below 3, got 3", [[3, 0]], [other, other[:3], other]),
        ("both source and destination, got 1", [[0, 1], [1, 2]], None),
        ("both source and destination, got 1", [[0, 1], [1, 2]], caches),
        (r"`pairs` must have shape \[any, 2\]", [[0, 1, 2]], None),
        ("`sources` must have one for each cache, got 1", pair, [other]),
        (r"`sources\[2\]` must have pages of 12 bytes", pair, [other, other, other[:, 0]]),
        (r"`sources\[0\]` must order a page's", pair, [other.transpose(1, 2), other, other]),
        (r"`sources\[1\]` must have pages without gaps", pair, [other, other[..., :3], other]),
        (r"`caches\[0\]` must not overlap `sources\[1\]`", pair, [other, caches[0], other]),
    ]:
        with refused(f"^copy_pages: .*{message}", *caches):
            ops.copy_pages(caches, torch.as_tensor(pairs), sources=sources)
    for message, given_caches, pages, rows in [
        ("`pages` must be distinct, got 2 twice", caches, [2, 0, 2], 2),
        ("`pages` must be 0 or more and below 4", caches, [0, 4], 2),
        ("`rows` must be positive", caches, [0], 0),
        ("divide into 5 . 3, got 12 elements", caches, [0], 5),
        ("have contiguous pages", [caches[0].transpose(1, 2)], [0], 2),
        (r"`caches\[0\]` must not overlap `caches\[3\]`", [*caches, caches[0]], [0], 2),
    ]:
        with refused(f"^transpose_pages: .*{message}", *caches):
            ops.transpose_pages(given_caches, torch.tensor(pages), rows, 3)


@each_device
@given(
    seed=seeds,
    requests=st.sampled_from([0, 1, 5, 70]),
    padding=st.integers(0, 3),
    page_size=st.integers(1, 20),
    columns=st.sampled_from([1, 4, 300]),
    dtype=st.sampled_from(INTEGERS),
)
def test_advancing(anywhere, seed, requests, padding, page_size, columns, dtype):
    torch.manual_seed(seed)
    table = torch.randint(-1, 1000, (requests, columns + 1), dtype=torch.int32)[:, 1:]
    old, sampled = torch.randint(columns * page_size, (requests,)), torch.randint(999, (requests,))
    tokens, positions, slots = anywhere.poisoned((3, requests + padding), dtype)
    counts, (page_counts, last_counts) = old.int(), anywhere.poisoned((2, requests), dtype)
    owned = torch.arange(columns) * page_size <= old[:, None]
    pages = anywhere.poisoned((int(owned.sum()) + padding,), torch.int32)
    starts = anywhere.poisoned((requests + padding + 1,), dtype)
    listed = {"page_starts": starts, "page_counts": page_counts, "last_counts": last_counts}

    ops.advance_requests(
        tokens, positions, slots, counts, sampled, table, page_size, pages=pages, **listed
    )

    page = table[torch.arange(requests), old // page_size]
    own_slots = torch.where(page < 0, -1, page * page_size + old % page_size)
    assert tokens.tolist() == sampled.tolist() + [0] * padding
    assert positions.tolist() == old.tolist() + [0] * padding
    assert slots.tolist() == own_slots.tolist() + [-1] * padding
    assert counts.tolist() == (old + 1).tolist()
    assert pages.tolist() == table[owned].tolist() + [-1] * padding
    assert page_counts.tolist() == owned.sum(1).tolist()
    assert starts.tolist() == [int(owned[:row].sum()) for row in range(len(starts))]
    assert ((page_counts - 1) * page_size + last_counts).tolist() == counts.tolist()


def test_bad_steps_change_nothing():
    outputs, table = torch.zeros(7, 3, dtype=torch.int32), torch.tensor([[1, 2], [3, 2**30]]).int()
    tokens, positions, slots, pages, starts, page_counts, last_counts = outputs
    listed = {"pages": pages[:2], "page_starts": starts, "page_counts": page_counts[:2]}
    for message, counts, token, options in [
        ("`key_counts` must be 0 or more and below 8, got 8", [0, 8], 0, {}),
        ("`page_table` must give slots that fit", [0, 4], 0, {}),
        ("`sampled` must fit the dtype of `tokens`", [0, 0], 2**31, {}),
        (
            "`pages` must have room for 3, got 2",
            [4, 0],
            0,
            listed | {"last_counts": last_counts[:2]},
        ),
        ("`last_counts` must be a tensor", [0, 0], 0, listed),
    ]:
        given_counts, sampled = torch.tensor(counts), torch.tensor([0, token])
        with refused(message, outputs, given_counts, error=(ValueError, TypeError)):
            ops.advance_requests(
                tokens, positions, slots, given_counts, sampled, table, 4, **options
            )
    outside = torch.zeros(3, dtype=torch.bool)
    for message, end, options in [
        ("`end` must be 5 to 2147483647, got 4", 4, {}),
        ("`added_start` must be 9 to", 9, {"added_start": 8, "added_end": 12}),
        ("`padding` must be 0 to 2147483643, got 2147483644", 9, {"padding": 2**31 - 4}),
    ]:
        with refused(f"^mask_vocabulary: {message}", outputs, outside):
            ops.mask_vocabulary(tokens, outside, positions, 5, end, **options)


@given(
    seed=seeds,
    edges=st.lists(st.integers(0, 50), min_size=4, max_size=4).map(sorted),
    padding=st.integers(0, 9),
    shape=st.sampled_from([(), (0,), (1,), (3, 37), (70001,)]),
    dtype=st.sampled_from(INTEGERS),
)
def test_masking_the_vocabulary(anywhere, seed, edges, padding, shape, dtype):
    torch.manual_seed(seed)
    start, end, added_start, added_end = edges
    ids = torch.randint(-3, 53, (*shape, 1 + seed % 2), dtype=dtype)[..., 0]
    ids = ids.where(ids != 52, torch.iinfo(dtype).min)
    out, outside = anywhere.poisoned(shape, dtype), anywhere.poisoned(shape, torch.bool)
    added = {"added_start": added_start, "added_end": added_end}
    ops.mask_vocabulary(out, outside, ids, start, end, padding=padding, **added)
    rows = torch.full((54,), -1)
    rows[start:end] = torch.arange(end - start)
    rows[added_start:added_end] = end - start + padding + torch.arange(added_end - added_start)
    expected = rows[ids.clamp(min=-1).long()]
    assert_same_bits(out, expected.clamp(min=0).to(dtype))
    assert_same_bits(outside, expected < 0)
