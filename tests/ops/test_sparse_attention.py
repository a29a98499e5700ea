import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from calls import example
from harness import FLOATS, at_thread_counts, each_device, each_float, refused, seeds
from selected import FORMS, Selected
from tilewright import ops

each_form = pytest.mark.parametrize("form", FORMS)
LENGTHS = [(1, 300), (0, 9), (4, 70), (3, 2), (1, 0)]


@each_form
def test_each_form(anywhere, form):
    Selected(anywhere, 2, 16, 300, form).check()


@each_device
@each_float
@each_form
def test_dtypes(anywhere, dtype, form):
    Selected(anywhere, 2, 5, 70, form, dtype).check(scale=0.08)


@each_device
@pytest.mark.parametrize("form", ["latent", "packed"])
@pytest.mark.parametrize(("heads", "page_size"), [(1, 1), (20, 2), (64, 256), (128, 64), (300, 7)])
def test_heads_and_pages(anywhere, form, heads, page_size):
    Selected(anywhere, 2, heads, 130, form, page_size=page_size).check()


@each_device
@pytest.mark.parametrize("form", ["latent", "packed"])
def test_one_token_with_many_keys(anywhere, form):
    Selected(anywhere, 1, 16, 2048, form).check()


@each_device
def test_more_tokens_than_a_gpu_has_multiprocessors(anywhere):
    Selected(anywhere, 140, 2, 9, "packed").check()


@pytest.mark.parametrize("form", ["latent", "packed"])
def test_sinks_counts_and_a_second_cache(anywhere, form):
    call = Selected(anywhere, 6, 4, 100, form)
    call.add_extra(200, 2, extra_counts=torch.tensor([200, 999, 0, 1, 0, 170]))
    sinks = torch.tensor([-math.inf, 0.0, 4.0, 200.0])
    call.check(sinks=sinks, index_counts=torch.tensor([90, 0, -3], dtype=torch.int32))


@each_device
@each_form
def test_no_keys_give_zeros_and_an_infinite_log_sum(anywhere, form):
    Selected(anywhere, 2, 3, 0, form).check()
    call = Selected(anywhere, 3, 3, 600, form)
    call.indices[0], call.indices[1, :590], call.indices[2, 5:] = -1, -1, -(2**31)
    call.check(sinks=torch.randn(3))


@each_device
def test_blocks_of_slots(anywhere):
    call = Selected(anywhere, 3, 8, 100, "latent")
    call.indices = call.random_indices(30, call.slot_count // 5).long()
    call.check(block_size=5)


@each_device
@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("block_size", "causal"), [(1, True), (4, False), (48, True)])
def test_positions_in_requests(anywhere, paged, padded, block_size, causal):
    call = Selected(anywhere, 20 if padded else 10, 4, 40, "rope")
    call.in_requests(LENGTHS, paged, padded, block_size, causal).check()


@settings(max_examples=15)
@given(
    seed=seeds,
    tokens=st.integers(1, 3),
    heads=st.integers(1, 40),
    count=st.integers(0, 600),
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(FLOATS),
    page_size=st.integers(1, 40),
    sizes=st.tuples(st.integers(1, 50), st.integers(0, 20)) | st.just((128, 64)),
    block_size=st.integers(0, 5),
)
def test_any_call(anywhere, seed, tokens, heads, count, form, dtype, page_size, sizes, block_size):
    torch.manual_seed(seed)
    call = Selected(anywhere, tokens, heads, count, form, dtype, page_size, sizes)
    if block_size:
        call.in_requests([(tokens, count)], block_size=block_size)
    call.check()


def test_threads_do_not_change_a_bit(cpu):
    given, _ = Selected(cpu, 2, 16, 1500, "rope", sizes=(64, 32)).arguments()
    at_thread_counts(lambda: ops.sparse_attention(**given) or given["out"].clone())


@each_device
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_cache": None}, "`value_cache` must"),
        ({"rope_cache": None}, "`rope_cache` must"),
        ({"query_rope": torch.zeros(5, 6, 32).bfloat16()}, "`query_rope` must have shape"),
        ({"indices": torch.zeros(4, 9).int()}, "`indices` must have shape"),
        ({"index_counts": torch.zeros(2).int()}, "`index_counts` must have a length that divides"),
        ({"block_size": 0}, "`block_size` must be 1 to"),
        ({"page_size": 16}, "`page_size` must be 0 unless"),
        ({"page_table": None}, "`page_table` must"),
        ({"key_starts": torch.arange(6)}, "`key_starts` must come without"),
        ({"extra_indices": torch.zeros(5, 9).int()}, "`extra_cache` must"),
        ({"extra_cache": torch.zeros(1, 4, 512).bfloat16()}, "`extra_cache` must be absent unless"),
        ({"key_cache": torch.zeros(4, 1168).byte(), "page_size": 3}, "`page_size` must be 1 to 2,"),
        ({"scale": math.inf}, "`scale` must be finite"),
    ],
)
def test_bad_arguments(anywhere, change, message):
    arguments = example("sparse_attention") | change
    with refused(f"^sparse_attention: {message}", arguments["out"], error=(ValueError, TypeError)):
        ops.sparse_attention(**arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [("page_table", 4), ("page_table", -1), ("key_counts", 65), ("query_starts", 9)],
)
def test_bad_tables(name, value):
    arguments = example("sparse_attention")
    arguments[name][-1] = value
    with refused(f"`{name}` must", arguments["out"]):
        ops.sparse_attention(**arguments)


@each_device
@pytest.mark.parametrize("form", ["latent", "packed"])
def test_a_slot_past_the_cache(anywhere, form):
    call = Selected(anywhere, 2, 4, 20, form)
    given, _ = call.arguments()
    given["indices"][1, 7] = call.slot_count
    with refused("`indices` must"):
        ops.sparse_attention(**given)
