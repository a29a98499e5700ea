import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_float,
    refused,
    seeds,
)
from tilewright import ops

FILTERS = [
    {},
    {"temperature": 0.0},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 20000},
    {"top_k": 10**6},
    {"top_k": -1, "top_p": 0.9},
    {"top_p": 0.0},
    {"top_p": 0.999},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 50, "top_p": 0.9},
    {"temperature": 0.6, "min_p": 0.001, "top_k": 300, "top_p": 0.8},
    {"top_k": 1, "rank_ties": True},
    {"top_k": 3000, "rank_ties": True},
    {"top_p": 0.9, "rank_ties": True},
    {"top_k": 200, "top_p": 0.999, "rank_ties": True},
]


def as_tensors(options, requests=1):
    return {
        name: value if name == "rank_ties" else torch.full((requests,), value)
        for name, value in options.items()
    }


def nudged(options, by):
    """A slightly looser or tighter filter: f32 sums cannot place a cut more finely."""
    options = dict(options)
    if options.get("top_p", 1) < 1:
        options["top_p"] += by
    if 0 < options.get("min_p", 0) < 1:
        options["min_p"] *= 1 - 10 * by
    return options


def check_filter(memory, row, **options):
    out = memory.poisoned((1, len(row)), row.dtype)
    ops.filter_logits(out, memory.put(row[None]), **as_tensors(options))
    kept = out[0] > -math.inf
    fewest, most = (references.survivors(row, **nudged(options, by)) for by in (-1e-6, 1e-6))
    assert not (fewest & (row > -math.inf) & ~kept).any(), "a token was wrongly dropped"
    assert not (kept & ~most).any(), "a token was wrongly kept"
    assert_same_bits(out[0], row.masked_fill(~kept, -math.inf))
    return kept


def draw(logits, seeds, steps, **options):
    tokens = torch.full((len(logits),), -1)
    ops.sample(tokens, logits, seeds, steps, **as_tensors(options, len(logits)))
    return tokens


def draw_many(row, count, **options):
    return draw(row.expand(count, -1), torch.arange(count), torch.zeros(count).int(), **options)


@each_float
@pytest.mark.parametrize("vocabulary", [1, 17, 255, 257, 50257])
def test_filters_match_sorting(anywhere, dtype, vocabulary):
    row = (torch.randn(vocabulary) * 3).to(dtype)
    for options in FILTERS:
        check_filter(anywhere, row, **options)


@given(
    seed=seeds,
    dtype=st.sampled_from(FLOATS),
    vocabulary=st.integers(1, 3000),
    spread=st.sampled_from([0.0, 0.01, 1.0, 30.0]),
    order=st.sampled_from(["random", "ascending", "few_values"]),
    oddities=st.lists(st.sampled_from([math.nan, -math.inf, math.inf]), max_size=3),
    options=st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.sampled_from([0.0, 0.25, 2.0]),
            "min_p": st.sampled_from([0.01, 0.3]),
            "top_k": st.integers(-1, 3001),
            "top_p": st.floats(0, 1, width=16),
            "rank_ties": st.booleans(),
        },
    ),
)
def test_any_row(anywhere, seed, dtype, vocabulary, spread, order, oddities, options):
    torch.manual_seed(seed)
    row = torch.randn(vocabulary) * spread
    row = {"random": row, "ascending": row.sort().values, "few_values": row.round()}[order]
    for oddity in oddities:
        row[torch.rand(vocabulary) < 0.2] = oddity
    kept = check_filter(anywhere, row.to(dtype), **options)
    tokens = draw_many(row.to(dtype), 20, **options)
    assert kept[tokens].all() if kept.any() else (tokens == 0).all()


def test_top_k_keeps_all_ties_and_top_p_drops_the_lowest_indices_first(anywhere):
    row = torch.zeros(8300)
    row[torch.randperm(8300)[:100]] = torch.rand(100) + 1
    assert check_filter(anywhere, row, top_k=2048).all()
    assert check_filter(anywhere, row, top_k=100).sum() == 100
    kept = check_filter(anywhere, torch.zeros(1000), top_p=0.2505)
    assert kept.tolist() == [False] * 749 + [True] * 251


def test_ranked_ties_keep_the_lowest_indices(anywhere):
    for options, count in [({"top_k": 400}, 400), ({"top_k": 400, "top_p": 0.501}, 201)]:
        kept = check_filter(anywhere, torch.zeros(20000), rank_ties=True, **options)
        assert kept.tolist() == [True] * count + [False] * (20000 - count)


def test_top_k_among_thousands_of_nearly_equal_logits(anywhere):
    row = 1 + torch.randperm(5000) * 2.0**-23
    assert torch.equal(check_filter(anywhere, row, top_k=777), row >= row.topk(777).values[-1])


def test_each_request_has_its_own_filter_and_may_be_filtered_in_place(anywhere):
    logits = anywhere.sliced((5, 30000), torch.float32)
    top_k = torch.tensor([1, 7, 0, 300, 29999], dtype=torch.int32)
    ops.filter_logits(logits, logits, top_k=top_k)
    assert logits.isfinite().sum(1).tolist() == [1, 7, 30000, 300, 29999]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"top_k": 9}, {"top_p": 0.7}])
@pytest.mark.parametrize("varied", ["seeds", "steps"])
def test_draws_follow_the_softmax(anywhere, options, varied):
    count, row = 40000, torch.full((700,), -math.inf)
    row[torch.randperm(700)[:40]] = torch.randn(40) * 0.7
    keys = (torch.arange(count), torch.zeros(count, dtype=torch.int64))
    tokens = draw(row.expand(count, -1), *(keys if varied == "seeds" else keys[::-1]), **options)

    kept = references.survivors(row, **options)
    expected = count * (row[kept] / options.get("temperature", 1)).softmax(0)
    seen = tokens.bincount(minlength=700)[kept]
    assert seen.sum() == count
    degrees = len(seen) - 1
    assert ((seen - expected) ** 2 / expected).sum() < degrees + 5 * math.sqrt(2 * degrees)


@each_float
@pytest.mark.parametrize("masked", [-math.inf, math.nan])
def test_a_masked_token_wins_only_if_all_are_masked(anywhere, dtype, masked):
    row = torch.full((1000,), masked, dtype=dtype)
    for options in FILTERS:
        assert (draw_many(row, 5, **options) == 0).all()
    row[613] = torch.finfo(dtype).min
    for options in FILTERS:
        assert (draw_many(row, 5, **options) == 613).all()


@pytest.mark.parametrize("options", [{}, {"top_k": 30}, {"top_p": 0.6}, {"min_p": 0.5}])
def test_uniform_draws_at_the_end_points(anywhere, options):
    # Found by inverting the generator: these give 0, and the largest double below 1.
    seeds = torch.full((2,), 2**64 - 0x9E3779B97F4A7C15)
    steps = torch.tensor([-1, 8454462832853231295])
    for _ in range(20):
        row = torch.full((3000,), -math.inf)
        row[torch.randperm(2000)[:200] + 500] = torch.randn(200)
        kept = check_filter(anywhere, row, **options).nonzero().flatten()
        assert torch.equal(draw(row.expand(2, -1), seeds, steps, **options), kept[[0, -1]])


def test_zero_temperature_is_argmax(anywhere):
    logits = torch.randn(30, 1000).round()
    keys = torch.arange(30)
    assert torch.equal(draw(logits, keys, keys, temperature=0.0), logits.argmax(1))


@pytest.mark.parametrize("temperature", [1e-42, 1e-20, 1e38])
def test_extreme_temperatures(anywhere, temperature):
    tokens = draw_many(torch.tensor([0.0, -math.inf, 1.0]), 100, temperature=temperature)
    assert set(tokens.tolist()) == ({0, 2} if temperature > 1 else {2})


def test_a_draw_depends_on_its_own_request_alone(anywhere):
    logits, seeds, steps = torch.randn(12, 20000), torch.arange(12) - 5, torch.arange(12) * 3
    together = at_thread_counts(lambda: draw(logits, seeds, steps, top_p=0.9))
    assert draw(logits[7:8], seeds[7:8], steps[7:8], top_p=0.9) == together[7]


@given(seed=seeds, dtype=st.sampled_from(FLOATS), lengths=st.tuples(*[st.integers(0, 900)] * 2))
def test_penalties(anywhere, seed, dtype, lengths):
    torch.manual_seed(seed)
    logits = anywhere.sliced((3, 200), dtype)
    before = logits.clone()
    generated, prompt = (torch.randint(-1, 200, (3, length)) for length in lengths)
    penalties = {
        "repetition": torch.rand(3) + 0.5,
        "frequency": torch.randn(3),
        "presence": torch.randn(3),
    }
    ops.apply_penalties(logits, generated, prompt_tokens=prompt.int(), **penalties)
    for i in range(3):
        values = (float(penalty[i]) for penalty in penalties.values())
        expected = references.penalize(
            before[i], generated[i].tolist(), prompt[i].tolist(), *values
        )
        assert_rounded(logits[i], expected, slack=5e-6)


def test_bad_arguments():
    logits, tokens, keys = torch.randn(2, 10), torch.tensor([7, 7]), torch.arange(2)
    for name, value in [
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_p", 2),
        ("min_p", -1),
    ]:
        with refused(f"sample: `{name}` must be .*, got {value} for request 1", tokens):
            ops.sample(tokens, logits, keys, keys, **{name: torch.tensor([1.0, value])})
    with refused("`logits` must have a vocabulary of 1 to 2\\^30, got 0", tokens):
        ops.sample(tokens, logits[:, :0], keys, keys)
    with refused("`top_k` must be int64 or int32, got float32", logits, error=TypeError):
        ops.filter_logits(logits, logits, top_k=torch.ones(2))
    with refused("apply_penalties: `generated_tokens` must be below 10, got 10", logits):
        ops.apply_penalties(logits, torch.tensor([[1], [10]]), presence=torch.ones(2))
    with refused("`repetition` must be positive and finite, got 0 for request 0", logits):
        ops.apply_penalties(logits, keys[:, None], repetition=torch.zeros(2))
