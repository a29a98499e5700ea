import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from calls import called, example
from harness import assert_same_bits, at_thread_counts, refused, seeds
from indexed import DTYPES, Request, check_selection
from tilewright import ops

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize("exact", [True, False])
def test_a_mixed_batch(anywhere, dtype, exact):
    lengths = [(1, 700), (19, 140), (0, 9), (5, 3), (2, 0)]
    check_selection(anywhere, [Request(*n, 64, 128, dtype, exact) for n in lengths], 130)


@settings(max_examples=settings().max_examples // 2)
@given(
    seed=seeds,
    dtype=st.sampled_from(DTYPES),
    lengths=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 200)), min_size=1, max_size=3),
    heads=st.sampled_from([1, 5, 17, 32, 70]),
    size=st.sampled_from([1, 7, 32, 50, 64, 130, 256]),
    page_size=st.sampled_from([1, 5, 16, 128]),
    count=st.integers(1, 150),
    causal=st.booleans(),
)
def test_any_sizes(anywhere, seed, dtype, lengths, heads, size, page_size, count, causal):
    torch.manual_seed(seed)
    requests = [Request(*n, heads, size, dtype) for n in lengths]
    check_selection(anywhere, requests, count, page_size, causal)


@pytest.mark.parametrize("count", [2048, 5000])
@pytest.mark.parametrize("kind", ["equal", "near", "spread", "not finite"])
def test_the_top_k_is_exact(anywhere, kind, count):
    request = Request(1, 8300, 2, 2, torch.float16)
    request.query[0], request.weights[0] = torch.eye(2), torch.tensor([1, -(2.0**-20)])
    request.keys[:] = torch.tensor([1, 0])
    some = torch.randperm(8300)[:100]
    if kind == "equal":
        request.keys[some, 0] = 2 * torch.rand(100).half()
    elif kind == "near":
        request.keys[:, 1] = torch.randint(2000, (8300,))
    elif kind == "spread":
        request.keys[:, 0] = (3 * torch.randn(8300)).clamp(max=9).exp()
    else:
        request.weights[0, 0], request.keys[:, 0] = torch.inf, 0
        request.keys[some, 0] = 1
    check_selection(anywhere, [request], count, 64)


def test_int8_at_its_extremes(anywhere):
    request = Request(2, 100, 32, 128, torch.int8, exact=False)
    request.query[0], request.query[1], request.keys[::3], request.keys[1::3] = -128, 127, -128, 127
    check_selection(anywhere, [request], 100)


def test_more_tokens_than_scratch_holds(anywhere):
    """A long request, or a wide page table, leaves room for few rows of scores."""
    torch.set_num_threads(1)
    request, table = Request(70, 90, 3, 8, torch.bfloat16), torch.zeros(2, 2000, dtype=torch.int32)
    positions = anywhere.poisoned((70, 40), torch.int32)
    counts, ends = torch.tensor([90, 180_000]), torch.tensor([70, 70])
    options = {"page_table": table, "key_counts": counts, "query_ends": ends}
    for columns in (table, table.repeat(1, 4)):
        options["page_table"] = columns
        ops.select_keys(positions, request.query, request.weights, request.keys[None], **options)
        request.check(positions)


@each_dtype
def test_rows_are_slices_and_spare_tokens_get_nothing(anywhere, dtype):
    request = Request(3, 77, 6, 128, dtype)

    def sliced(tensor):
        return anywhere.sliced(tensor.shape, tensor.dtype).copy_(tensor)

    def longer(tensor):
        return None if tensor is None else sliced(torch.cat([tensor, tensor]))

    positions = anywhere.sliced((6, 20), torch.int32)
    ops.select_keys(
        positions,
        longer(request.query),
        longer(request.weights).T.contiguous().T,
        sliced(request.keys)[None],
        query_ends=torch.tensor([3]),
        query_scales=longer(request.query_scales),
        key_scales=None if request.key_scales is None else request.key_scales[None],
    )
    request.check(positions[:3])
    assert (positions[3:] == -1).all()


def test_bits_depend_on_neither_threads_nor_the_batch(cpu):
    requests = [Request(*n, 16, 64, torch.bfloat16, exact=False) for n in [(3, 1500), (18, 300)]]
    together = at_thread_counts(lambda: check_selection(cpu, requests, 200), (1, 7))
    assert_same_bits(check_selection(cpu, requests[:1], 200), together[:3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_counts": None}, "`key_counts` must be given with `page_table`"),
        ({"key_counts": torch.full((5,), 65)}, "`key_counts` must .* got 65"),
        ({"page_table": torch.full((5, 4), 4)}, "`page_table` must .* got 4"),
        ({"query_ends": torch.tensor([1, 3, 2, 4, 5])}, "`query_ends` must never fall, got 2"),
        ({"query_ends": torch.tensor([1, 2, 3, 4, 6])}, "`query_ends` must .* got 6"),
        ({"query_counts": torch.ones(5).int()}, "`query_counts` must come without `query_ends`"),
        ({"key_ends": torch.ones(5).int()}, "`key_ends` must come without `page_table`"),
        ({"key_scales": torch.ones(4, 16)}, "`key_scales` must be given for int8, and only then"),
        ({"weights": torch.ones(5, 2)}, "`weights` must have shape"),
        (
            {"page_table": None, "key_counts": None, "query_ends": None},
            "`query` must have the same number of tokens for each of 4 requests, got 5",
        ),
    ],
)
def test_bad_arguments(change, message):
    arguments = example("select_keys")
    with refused(message, arguments["positions"]):
        called("select_keys", arguments | change)
