"""Choosing experts, sorting the routes, and moving rows to the experts and back."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantizers
from calls import called, example, tensors_of
from harness import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_device,
    each_float,
    refused,
    seeds,
)
from references import exact
from routes import assert_routed, permuted, random_ids, sorted_routes
from tilewright import ops

INTEGERS = [torch.int32, torch.int64]
DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "kept_groups": 4, "group_top": 2, "scale": 2.5}


def route(memory, logits, routes, dtype=torch.float32, index_dtype=torch.int32, **options):
    shape = (*logits.shape[:-1], routes)
    weights, ids = memory.poisoned(shape, dtype), memory.poisoned(shape, index_dtype)
    ops.route_tokens(weights, ids, logits, **options)
    return weights, ids


def check_routing(memory, logits, routes, *dtypes, **options):
    assert_routed(*route(memory, logits, routes, *dtypes, **options), logits, **options)


@each_float
def test_the_routers_of_models(anywhere, dtype):
    for experts, routes, options in [
        (128, 8, {"renormalize": True}),
        (8, 2, {"renormalize": True}),
        (60, 4, {}),
        (160, 6, {"groups": 8, "kept_groups": 3, "scale": 16.0}),
        (256, 8, DEEPSEEK | {"bias": torch.rand(256) / 8, "renormalize": True, "eps": 1e-20}),
        (384, 8, {"scoring": "sigmoid", "bias": torch.rand(384).to(dtype)}),
        (512, 10, {"groups": 32, "kept_groups": 2}),
        (3000, 70, {"groups": 75, "kept_groups": 40}),
    ]:
        check_routing(anywhere, anywhere.sliced((3, 23, experts), dtype), routes, dtype, **options)


@given(seed=seeds, data=st.data())
def test_any_router(anywhere, seed, data):
    torch.manual_seed(seed)
    groups, size = data.draw(st.integers(1, 19)), data.draw(st.integers(1, 35))
    kept = data.draw(st.integers(1, groups))
    logits = anywhere.sliced((6, groups * size), data.draw(st.sampled_from(FLOATS))).mul_(2)
    options = {
        "scoring": data.draw(st.sampled_from(["softmax", "sigmoid"])),
        "bias": data.draw(st.sampled_from([None, anywhere.random((groups * size,), torch.half)])),
        "groups": groups,
        "kept_groups": kept,
        "group_top": data.draw(st.integers(1, min(size, 2))),
        "scale": data.draw(st.sampled_from([1.0, -2.5])),
        "scores": data.draw(st.sampled_from([None, anywhere.sliced(logits.shape, torch.float32)])),
    }
    options |= data.draw(st.sampled_from([{}, {"renormalize": True, "eps": 0.25}]))
    dtypes = data.draw(st.sampled_from(FLOATS)), data.draw(st.sampled_from(INTEGERS))
    check_routing(anywhere, logits, data.draw(st.integers(1, kept * size)), *dtypes, **options)


def test_ties_go_to_the_lower_id_and_the_lower_group(anywhere):
    logits = torch.zeros(1, 80)
    logits[0, ::2] = -0.0
    logits[0, [77, 45, 13]] = 1
    assert route(anywhere, logits, 5)[1].tolist() == [[13, 45, 77, 0, 1]]
    for top in (1, 2):
        ids = route(anywhere, logits, 4, groups=8, kept_groups=2, group_top=top)[1]
        assert ids.tolist() == [[13, 45, 10, 11]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_whose_scores_round_alike_keep_their_order(anywhere, scoring):
    logits = torch.tensor([[-400.0, 30, -300, 40, -200]])
    assert route(anywhere, logits, 5, scoring=scoring)[1].tolist() == [[3, 1, 4, 2, 0]]


@pytest.mark.parametrize(
    "options", [{}, DEEPSEEK, DEEPSEEK | {"bias": torch.full((40,), math.nan)}]
)
def test_rows_that_are_not_finite_get_distinct_ids_and_finite_weights(anywhere, options):
    logits = torch.randn(5, 40)
    logits[0], logits[1], logits[2], logits[3, ::2] = math.nan, -math.inf, math.inf, math.nan
    weights, ids = route(anywhere, logits, 8, renormalize=True, **options)
    assert all(len(set(row) & set(range(40))) == 8 for row in ids.tolist())
    assert weights.isfinite().all()
    assert "bias" in options or (ids[3] % 2 == 1).all()


def test_excluded_groups_never_win_although_all_keys_are_negative(anywhere):
    check_routing(anywhere, torch.randn(9, 64), 32, bias=-2 - torch.rand(64), **DEEPSEEK)


def test_one_expert(anywhere):
    weights, ids = route(anywhere, torch.randn(3, 1), 1)
    assert (weights.tolist(), ids.tolist()) == ([[1]] * 3, [[0]] * 3)


def check_sort(memory, ids, experts, dtype=torch.int32, **options):
    expected = sorted_routes(ids, experts, **options)
    block, capacity = options.get("block_size", 1), options.get("capacity", 0)
    room = experts * (block - 1) + (experts * capacity or ids.numel())
    shapes = {"order": (room,), "block_experts": (room // block,), "positions": ids.shape}
    shapes |= {"ends": (experts,), "counts": (experts,), "active": (experts, 2), "total": (1,)}
    outputs = {name: memory.poisoned(shape, dtype) for name, shape in shapes.items()}
    for name in ("order", "block_experts"):
        outputs[name].fill_(-7)
        expected[name] += [-7] * (len(outputs[name]) - len(expected[name]))
    ops.sort_routes(ids=ids, experts=experts, **outputs, **options)
    outputs["positions"] = outputs["positions"].flatten()
    for name, tensor in outputs.items():
        assert torch.equal(tensor, torch.tensor(expected[name], dtype=dtype)), name


@pytest.mark.parametrize("skewed", [False, True])
@each_device
def test_sorting_on_both_sides_of_each_limit_of_a_gpu(anywhere, skewed):
    for routes, experts in [
        (0, 3),
        (8, 128),
        (1024, 1),
        (1025, 33),
        (8192, 1024),
        (8193, 1025),
        (30001, 2500),
    ]:
        ids = random_ids(routes, 1, experts, skewed)
        for options in ({}, {"block_size": 16}, {"capacity": 9}):
            check_sort(anywhere, ids, experts, **options)


@each_device
@given(seed=seeds, data=st.data())
def test_any_sort(anywhere, seed, data):
    torch.manual_seed(seed)
    tokens, routes, experts = (data.draw(st.integers(1, most)) for most in (600, 9, 70))
    options = {
        "first_expert": data.draw(st.sampled_from([-1, 0, 5])),
        "capacity": data.draw(st.sampled_from([0, 0, 1, 11])),
        "block_size": data.draw(st.sampled_from([1, 3, 64])),
        "padding": data.draw(st.sampled_from([-1, tokens * routes])),
    }
    named = experts if options["first_expert"] < 0 else experts + 9
    ids = random_ids(routes, tokens, named, data.draw(st.booleans()), INTEGERS[seed % 2]).T
    check_sort(anywhere, ids, experts, data.draw(st.sampled_from(INTEGERS)), **options)


@each_device
def test_a_shard_skips_ids_that_only_their_high_bits_put_outside_it(anywhere):
    check_sort(anywhere, torch.tensor([2**32 + 1, 1, 1 - 2**32, 0]), 2, first_expert=0)


@each_device
def test_unsorting_undoes_the_sort_and_reads_nothing_past_the_total(anywhere):
    ids = random_ids(50, 3, 9)
    order, owners, total = torch.zeros(300).int(), torch.full((40,), 99), torch.zeros(1).int()
    ops.sort_routes(order, ids, 9, block_size=8, padding=150, block_experts=owners, total=total)
    found = anywhere.poisoned((3, 50), torch.int32).T
    ops.unsort_routes(found, anywhere.put(order), anywhere.put(owners), total, 8)
    assert torch.equal(found, ids)


@each_device
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.int64], ids=str)
def test_permuting_rows(anywhere, dtype):
    for width, routes, margin in [(1, 1, 3), (77, 3, 3), (2048, 8, 0), (1040, 2, 0)]:
        x = anywhere.sliced((21, width), dtype, margin).copy_(30 * torch.randn(21, width))
        order = torch.randint(-3, 21 * routes, (100,))[::2]
        out = anywhere.sliced((50, width), dtype, margin)
        ops.permute_rows(out, x, order, routes)
        assert_same_bits(out, permuted(x, order, routes))


@each_device
def test_permuting_more_rows_than_a_gpu_keeps_in_cache(anywhere):
    x, order = (
        torch.arange(20000 * 200, dtype=torch.int32).view(-1, 200),
        torch.randint(-1, 20000, (70,)),
    )
    out = anywhere.poisoned((70, 200), x.dtype)
    ops.permute_rows(out, x, order)
    assert_same_bits(out, permuted(x, order, 1))


@each_float
@pytest.mark.parametrize("width", [75, 2304])
def test_permuting_and_quantizing(anywhere, dtype, width):
    x, ids = anywhere.random((9, width), dtype), torch.randint(2, 6, (9, 3))
    order, factors = torch.randperm(27) - 2, anywhere.sliced((4, width), torch.float32)
    offset, own = torch.tensor([0.375]), factors[ids.flatten()[order] - 2]
    for code, groups, smoothing, factor in [
        (torch.int8, 1, {}, 1),
        (quantizers.E4M3, 3, {}, 1),
        (torch.int8, 1, {"factors": factors[:1]}, factors[:1]),
        (torch.int8, 3, {"factors": factors[0, :1], "offset": offset}, factors[0, 0]),
        (quantizers.E4M3, 1, {"factors": factors, "ids": ids, "first_expert": 2}, own),
    ]:
        values = exact(permuted(x, order, 3)) * factor + smoothing.get("offset", 0)
        values = values.float().masked_fill(order[:, None] < 0, 0)
        out, scales = (
            anywhere.poisoned((27, width), code),
            anywhere.poisoned((27, groups), torch.float32),
        )
        ops.permute_quantize(out, x, order, 3, scales, **smoothing)
        expected = quantizers.quantize(values, code, scales.shape)
        assert_same_bits(out, expected.codes)
        assert_same_bits(scales, expected.scales)
        scale = torch.tensor([0.02])
        ops.permute_quantize(out, x, order, 3, scale, static=True, **smoothing)
        assert_same_bits(out, quantizers.codes_of(values, code, scale))


@each_float
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
def test_combining(anywhere, dtype, out_dtype):
    for width, routes, margin in [(1, 1, 3), (77, 19, 3), (2048, 8, 0), (264, 2, 0), (40, 0, 0)]:
        rows = anywhere.sliced((31, width), dtype, margin)
        rows[0] = math.nan
        positions = torch.randint(1, 31, (2, 7, routes), dtype=INTEGERS[routes % 2])
        positions[torch.rand(positions.shape) < 0.2], positions[0, 0] = -1, -1
        weights = torch.randn(routes, 7, 2).to(out_dtype).permute(2, 1, 0)
        for given_weights in (None, weights.masked_fill(positions < 0, math.nan)):
            out = anywhere.sliced((2, 7, width), out_dtype, margin)
            ops.combine_routes(out, rows, positions, given_weights)
            terms = exact(rows)[positions] * (1 if given_weights is None else weights[..., None])
            terms[positions < 0] = 0
            assert_rounded(out, terms.sum(2), slack=3e-7 * terms.abs().sum(2))


def test_combining_adds_in_the_order_of_the_routes(anywhere):
    rows, out = (
        torch.tensor([[2.0**24], [-(2.0**24)], [1]]),
        anywhere.poisoned((2, 1), torch.float32),
    )
    ops.combine_routes(out, rows, torch.tensor([[0, 1, 2], [2, 0, 1]]))
    assert out.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("op", "output"),
    [("route_tokens", "weights"), ("permute_quantize", "out"), ("combine_routes", "out")],
)
def test_the_same_bits_at_any_thread_count(op, output):
    at_thread_counts(lambda: called(op, example(op, 300))[output])


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("route_tokens", {"groups": 5}, "`groups` must divide the 72 experts, got 5"),
        ("route_tokens", {"kept_groups": 7}, "`kept_groups` must be from 1 to 6, got 7"),
        ("route_tokens", {"groups": 72}, "`ids` must have at most 3 routes for a token, got 6"),
        ("route_tokens", {"groups": 72, "kept_groups": 9}, "`group_top` must be from 1 to 1"),
        ("route_tokens", {"renormalize": False}, "`eps` must be 0 without `renormalize`"),
        ("route_tokens", {"eps": -1.0}, "`eps` must be finite and 0 or more"),
        ("route_tokens", {"bias": torch.ones(71)}, r"`bias` must have shape \[72\]"),
        ("route_tokens", {"weights": torch.ones(5, 5)}, r"`weights` must have shape \[5, 6\]"),
        ("sort_routes", {"ids": torch.full((5, 3), 7)}, "`ids` must be below 7, got 7 at index 0"),
        ("sort_routes", {"experts": 0}, "`experts` must be from 1 to"),
        ("sort_routes", {"block_size": 5}, "`order` must have a length of 40 or more, got 36"),
        ("sort_routes", {"capacity": 5}, "`order` must have a length of 56 or more"),
        ("sort_routes", {"capacity": 2**30}, "`order` must need at most 2\\^30 positions"),
        ("sort_routes", {"block_size": 1}, "`block_experts` must have a length of 15 or more"),
        ("sort_routes", {"active": torch.ones(6, 2).int()}, "`active` must have a length of 7"),
        ("sort_routes", {"total": torch.ones(2).int()}, "`total` must have one element"),
        ("unsort_routes", {"total": torch.tensor([21])}, "`total` must be from 0 to 20, got 21"),
        ("unsort_routes", {"block_size": 3}, "`total` must be from 0 to 15, got 20"),
        ("permute_rows", {"routes": 1}, "`order` must be below 5"),
        ("permute_rows", {"routes": 0}, "`routes` must be from 1 to"),
        ("permute_quantize", {"first_expert": 7}, "`ids` must name rows of `factors`"),
        ("permute_quantize", {"ids": None}, r"`factors` must have shape \[1, 528\]"),
        ("permute_quantize", {"order": torch.full((10,), 10)}, "`order` must be below 10"),
        ("combine_routes", {"rows": torch.ones(3, 528)}, "`positions` must be below 3"),
        ("combine_routes", {"weights": torch.ones(5, 2)}, r"`weights` must have shape \[5, 3\]"),
    ],
)
def test_bad_arguments(op, change, message):
    arguments = example(op)
    with refused(f"^{op}: {message}", *tensors_of(arguments).values()):
        called(op, arguments | change)
