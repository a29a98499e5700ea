import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import FLOATS, FP8S, assert_same_bits, at_thread_counts, is_poison, refused, seeds
from paged import empty_cache
from tilewright import ops


@given(
    seed=seeds,
    shape=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 33), st.integers(1, 70)),
    tokens=st.integers(0, 50),
    dtype=st.sampled_from(FLOATS),
    cache_dtype=st.sampled_from(FLOATS + FP8S),
    layout=st.sampled_from(["hnd", "nhd"]),
)
def test_row_major_writes(anywhere, seed, shape, tokens, dtype, cache_dtype, layout):
    torch.manual_seed(seed)
    pages, heads, page_size, size = shape
    caches = [empty_cache(anywhere, layout, shape, cache_dtype) for _ in range(2)]
    expected = [cache.clone() for cache in caches]
    sources = anywhere.random((tokens, 2 * heads, size), dtype).chunk(2, 1)
    slots = torch.randint(-2, pages * page_size, (tokens,))
    if anywhere.on_gpu:  # Equal slots have no order there.
        slots[(slots == slots[:, None]).triu(1).any(1)] = -1
    scales = (0.25, 3.0) if cache_dtype in FP8S else (1.0, 1.0)

    ops.write_kv_cache(*caches, *sources, slots, key_scale=scales[0], value_scale=scales[1])

    for cache, wanted, source, scale in zip(caches, expected, sources, scales, strict=True):
        stored = references.to_fp8(source, cache_dtype, scale) if cache_dtype in FP8S else source
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                wanted[slot // page_size, :, slot % page_size] = stored[token].to(cache_dtype)
        assert_same_bits(cache, wanted)


@given(
    seed=seeds,
    page_size=st.sampled_from([1, 8, 16, 21, 32]),
    sizes=st.tuples(st.sampled_from([16, 80, 144]), st.integers(1, 150)),
    dtype=st.sampled_from(FLOATS),
    cache_dtype=st.sampled_from([*FLOATS, *FP8S, torch.int8]),
    classic=st.booleans(),
)
def test_classic_and_int8_writes(anywhere, seed, page_size, sizes, dtype, cache_dtype, classic):
    torch.manual_seed(seed)
    is_int8, chunk = cache_dtype is torch.int8, 16 // cache_dtype.itemsize
    shapes = [(page_size, size) for size in sizes]
    if classic or not is_int8:
        shapes = [(sizes[0] // chunk, page_size, chunk), (sizes[1], page_size)]
    caches = [anywhere.poisoned((3, 2, *shape), cache_dtype) for shape in shapes]
    steps = anywhere.poisoned((2, 3, page_size, 2), torch.float32)
    options = {"key_scale": 0.25, "value_scale": 3.0} if cache_dtype in FP8S else {}
    if is_int8:
        options = {"key_slot_scales": steps[0].mT, "value_slot_scales": steps[1].mT}
    slots = (
        torch.arange(3 * page_size).roll(seed % 2) if seed % 3 else torch.randperm(3 * page_size)
    )
    sources = [anywhere.sliced((len(slots), 2, size), dtype) for size in sizes]
    sources[0][-1, 0], skipped = 0, int(slots[0])

    ops.write_kv_cache(*caches, *sources, slots.where(slots != skipped, -1), **options)

    if caches[0].ndim == 5:
        caches = [caches[0].transpose(2, 3).flatten(3), caches[1].mT]
    for cache, source, step, scale in zip(caches, sources, steps, (0.25, 3.0), strict=True):
        if is_int8:
            stored, scales = references.int8_rows(source)
            assert_same_bits(step.flatten(0, 1)[slots[1:]], scales[1:])
        else:
            stored = references.to_fp8(source, cache_dtype, scale) if options else source
        by_slot = cache.transpose(1, 2).flatten(0, 1)
        assert_same_bits(by_slot[slots[1:]], stored[1:].to(cache_dtype))
        assert is_poison(by_slot[skipped])
        assert is_poison(step.flatten(0, 1)[skipped])


@pytest.mark.parametrize("cache_dtype", FP8S, ids=["e4m3", "e5m2"])
def test_fp8_rounds_every_f16_to_nearest_even_and_saturates(anywhere, cache_dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(1, 1, -1)
    caches = [anywhere.poisoned((1, 1, 1, 2**16), cache_dtype) for _ in range(2)]
    ops.write_kv_cache(*caches, values, values, torch.tensor([0]))
    expected = references.to_fp8(values, cache_dtype).float()
    torch.testing.assert_close(caches[0][0].float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cache_dtype", FLOATS + FP8S, ids=lambda dtype: str(dtype)[6:])
def test_packed_pages_do_not_depend_on_the_order_of_writes(anywhere, cache_dtype):
    key, value = torch.randn(2, 300, 3, 80).bfloat16()
    slots = torch.arange(5, 305)

    def write(order):
        caches = anywhere.poisoned((2, 7, 3, 48, 80), cache_dtype)
        ops.write_kv_cache(*caches, key[order], value[order], slots[order], layout="packed")
        return caches

    in_runs = at_thread_counts(lambda: write(torch.arange(300)))
    assert_same_bits(at_thread_counts(lambda: write(torch.randperm(300))), in_runs)
    assert in_runs.float().isnan().sum() == 2 * (7 * 48 - 300) * 3 * 80


@pytest.mark.parametrize("layout", ["packed", "rows"])
def test_negative_slots_write_nothing(anywhere, layout):
    caches, key = anywhere.poisoned((2, 3, 2, 16, 32), torch.bfloat16), torch.randn(40, 2, 32)
    ops.write_kv_cache(*caches, key, key, torch.arange(-40, 0), layout=layout)
    assert is_poison(caches)


def test_the_last_write_to_a_slot_wins_at_any_thread_count(cpu):
    key, slots = torch.randn(2000, 1, 64), torch.arange(2000) % 50

    def write():
        caches = cpu.poisoned((2, 1, 1, 50, 64), key.dtype)
        ops.write_kv_cache(*caches, key, key, slots)
        return caches[0, 0, 0]

    assert_same_bits(at_thread_counts(write), key[-50:, 0])


@given(
    seed=seeds,
    counts=st.lists(st.integers(0, 9), max_size=5),
    page_size=st.integers(1, 50),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_slot_mapping(anywhere, seed, counts, page_size, dtype):
    torch.manual_seed(seed)
    table = torch.randint(-1, 1000, (len(counts), 9), dtype=torch.int32)[:, :6]
    positions = torch.randint(-1, 6 * page_size, (sum(counts) + 2,))
    slots = anywhere.poisoned(positions.shape, dtype).fill_(7)

    ops.map_slots(slots, positions, table, torch.tensor([0, *counts]).cumsum(0), page_size)

    owners = [request for request, count in enumerate(counts) for _ in range(count)]
    for slot, request, position in zip(slots.tolist(), owners, positions.tolist(), strict=False):
        page = int(table[request, position // page_size])
        assert slot == (-1 if min(page, position) < 0 else page * page_size + position % page_size)
    assert slots[-2:].tolist() == [7, 7]


def test_bad_arguments(cpu):
    caches, key = cpu.poisoned((2, 4, 1, 16, 8), torch.float32), torch.randn(2, 1, 8)
    with refused("write_kv_cache: `slots` must be below 64, got 64 at index 1", caches):
        ops.write_kv_cache(*caches, key, key, torch.tensor([0, 64]))
    with refused(r"`value` must have shape \[2, 1, 8\], got \[1, 1, 8\]", caches):
        ops.write_kv_cache(*caches, key, key[:1], torch.tensor([0, 1]))
    with refused("`key_cache` must not overlap `value_cache`", caches):
        ops.write_kv_cache(caches[0], caches[0], key, key, torch.tensor([0, 1]))
    with refused("`value_scale` must be positive and finite, got 0"):
        ops.write_kv_cache(*caches.to(FP8S[0]), key, key, torch.tensor([0, 1]), value_scale=0)
    with refused("`key_slot_scales` must be a tensor", error=TypeError):
        ops.write_kv_cache(*caches.to(torch.int8), key, key, torch.tensor([0, 1]))
    with refused("`value_slot_scales` must come only with int8 caches", caches):
        ops.write_kv_cache(*caches, key, key, torch.tensor([0, 1]), value_slot_scales=torch.ones(1))

    slots, starts = cpu.poisoned((2,), torch.int32), torch.tensor([0, 2])
    with refused("map_slots: `positions` must fall within the 1 pages of a request, got 16"):
        ops.map_slots(slots, torch.tensor([0, 16]), torch.tensor([[3]]), starts, 16)
    with refused("`page_table` must give slots that fit the dtype of `slots`"):
        ops.map_slots(slots, torch.tensor([0, 1]), torch.tensor([[2**28]]), starts, 16)
    assert is_poison(slots)
