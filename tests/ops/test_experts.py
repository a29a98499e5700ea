"""The fused layer of experts, against float64."""

import math
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    at_thread_counts,
    each_device,
    refused,
    seeds,
)
from quantized import E4M3, fitted, random_scales
from routes import random_ids
from stacks import (
    FLOAT_KINDS,
    STACKED_KINDS,
    assert_mixed,
    check_mixed,
    exact_inputs,
    expert_arguments,
    random_stack,
    shared_stack,
)
from tilewright import ops

EXPERTS = 5
BLOCKS = {"group_size": 64, "channels_per_scale": 64, "scales": torch.float32}
# What checkpoints have: a kind of weight, its options, and those of the op.
SCHEMES = {
    "bf16": ("packed.float", {}, {}),
    "f16": ("rows.float", {"dtype": torch.float16}, {}),
    "w8a16": ("packed.int8", {}, {}),
    "w8a8": ("packed.int8", {"scales": torch.float32}, {"x_code": "int8"}),
    "block_fp8": ("packed.e4m3", BLOCKS, {}),
    "fp8_w8a8": ("rows.e4m3", {"scales": torch.float32}, {"x_code": "e4m3"}),
    "block_fp8_w8a8": ("packed.e4m3", BLOCKS, {"x_code": "e4m3", "x_group_size": 64}),
    "w4a16": ("packed.uint4", {"group_size": 32}, {}),
    "w4a8": ("packed.uint4", {"group_size": 64}, {"x_code": "int8"}),
    "w4a8_groups": ("packed.uint4", {"group_size": 32}, {"x_code": "int8", "x_group_size": 32}),
    "mxfp4": ("packed.e2m1", {"group_size": 32}, {}),
    "nvfp4": ("packed.e2m1", {"group_size": 16, "scales": E4M3, "global_scale": 0.125}, {}),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def projections(memory, kind, width=128, inner=64, gated=True, **options):
    """Scales that are powers of two leave no weight to round, so tolerances stay tight."""
    width, inner = (max(fitted(kind, size, size)) for size in (width, inner))
    options |= {} if kind in FLOAT_KINDS else {"powers_of_two": True}
    return [
        shared_stack(memory.on_gpu, kind, EXPERTS, *shape, **options)
        for shape in [((1 + gated) * inner, width), (width, inner)]
    ]


def layer(memory, scheme, tokens, routes=3, skewed=False, **shape):
    """The arguments of `check_mixed`."""
    kind, weight_options, options = SCHEMES[scheme]
    up, down = projections(memory, kind, **shape, **weight_options)
    dtype = weight_options.get("dtype", torch.bfloat16)
    code, group_size = options.get("x_code", "none"), options.get("x_group_size", 0)
    x = memory.put(exact_inputs(tokens, up.depth, code, group_size, dtype))
    ids = random_ids(tokens, routes, EXPERTS, skewed)
    weights = torch.randn(ids.shape).masked_fill(ids < 0, math.nan)
    return {"x": x, "ids": ids, "route_weights": weights, "up": up, "down": down} | options


def mix(out, up, down, **arguments):
    ops.mix_experts(out, **arguments, **expert_arguments(up.arguments, down.arguments))
    return out


@each_scheme
def test_the_schemes_of_checkpoints(anywhere, scheme):
    for tokens, skewed in [(1, False), (7, False), (150, True)]:
        given = layer(anywhere, scheme, tokens, skewed=skewed, width=256, inner=128)
        check_mixed(anywhere, **given, out_dtype=given["x"].dtype if tokens == 7 else torch.float32)


@pytest.mark.parametrize("kind", [kind for kind in STACKED_KINDS if not kind.startswith("ggml.iq")])
def test_every_format(anywhere, kind):
    up, down = projections(anywhere, kind, 72, 40, group_size=32)
    x, ids = torch.randn(30, up.depth).bfloat16(), random_ids(30, 2, EXPERTS, skewed=True)
    check_mixed(anywhere, x, ids, torch.rand(30, 2), up, down)


@pytest.mark.parametrize("scheme", ["bf16", "w8a8", "mxfp4"])
@pytest.mark.parametrize("tokens", [2, 60])
def test_biases_and_every_activation(anywhere, scheme, tokens):
    for dtype, activation in [
        (torch.float32, {"activation": "swiglu_oai", "gate": "interleaved"}),
        (torch.bfloat16, {"activation": "swiglu_oai", "alpha": 1.25, "limit": 0.5}),
        (torch.float16, {"activation": "silu", "gate": "interleaved"}),
        (torch.float32, {"activation": "gelu"}),
        (torch.float32, {"activation": "gelu_tanh"}),
        (torch.float32, {"activation": "identity"}),
        (torch.bfloat16, {"activation": "gelu_quick", "gate": "none"}),
    ]:
        given = layer(anywhere, scheme, tokens, gated=activation.get("gate") != "none")
        for name in ("up", "down"):
            given[f"{name}_bias"] = anywhere.sliced((EXPERTS, given[name].channels), dtype)
        check_mixed(anywhere, **given, **activation)


@each_device
@pytest.mark.parametrize("scheme", ["bf16", "w8a8", "w4a16"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_route_weights_on_the_inputs_or_not_at_all(anywhere, scheme, tokens):
    given = layer(anywhere, scheme, tokens) | {"down_bias": torch.randn(EXPERTS, 128)}
    check_mixed(anywhere, **given | {"route_weights": None})
    given["route_weights"] = random_scales((3, tokens), torch.bfloat16, 2, powers_of_two=True).T
    check_mixed(anywhere, **given, weighs_inputs=True, up_bias=torch.randn(EXPERTS, 128))


@each_device
@pytest.mark.parametrize("scheme", ["bf16", "block_fp8_w8a8"])
def test_a_shard_adds_only_its_own_experts(anywhere, scheme):
    for tokens, first in [(4, 0), (80, 6)]:
        ids = random_ids(tokens, 3, 14, dtype=torch.int64)
        ids[0, 0] = 2**32 + first
        given = layer(anywhere, scheme, tokens) | {
            "ids": ids,
            "route_weights": torch.rand(tokens, 3),
        }
        check_mixed(anywhere, **given, first_expert=first)


@each_device
@each_scheme
def test_no_expert_one_expert_for_all_routes_and_nan_in_idle_ones(anywhere, scheme):
    given = layer(anywhere, scheme, 40) | {"route_weights": torch.rand(40, 3)}
    given["ids"][:] = 3
    given["ids"][::4] = -1
    given["x"][::4] = math.nan
    given["up_bias"] = torch.full((EXPERTS, 128), math.nan).index_fill(0, torch.tensor(3), 0.5)
    assert (check_mixed(anywhere, **given)[::4] == 0).all()
    given["ids"][:] = -1
    assert (check_mixed(anywhere, **given) == 0).all()


@each_device
@pytest.mark.parametrize("scheme", ["bf16", "w8a8"])
@pytest.mark.parametrize("tokens", [2, 90])
def test_in_place_and_with_a_residual(anywhere, scheme, tokens):
    given = layer(anywhere, scheme, tokens)
    x = given["x"].clone()
    expected = check_mixed(anywhere, **given, out_dtype=x.dtype)
    assert_same_bits(mix(x, **given | {"x": x}), expected)
    residual = anywhere.sliced(x.shape, x.dtype)
    expected = check_mixed(anywhere, **given, out_dtype=x.dtype, residual=residual)
    assert_same_bits(mix(residual, **given, residual=residual), expected)


@pytest.mark.parametrize("x_code", ["int8", "e4m3"])
def test_x_code_quantises_the_input_of_both_projections(anywhere, x_code):
    """Each projection is the identity. A value under a millionth of its neighbour is lost."""
    eye = torch.eye(32).to(torch.int8 if x_code == "int8" else E4M3)[None]
    options = {"up_codes": eye, "down_codes": eye, "code": x_code, "x_code": x_code}
    options |= {"activation": "identity", "gate": "none"}
    x, ids, out = torch.ones(1, 32).bfloat16(), torch.zeros(1, 1).int(), torch.zeros(1, 32)
    large = torch.zeros(1, 32).index_fill(1, torch.tensor(0), 2**24)
    ops.mix_experts(out, x + large.bfloat16(), ids, up_bias=-large, **options)
    assert (out[0, 1:] == 0).all()
    ops.mix_experts(out, x, ids, up_bias=large, **options)
    assert_rounded(out, large.double(), roundings=8)


@given(seed=seeds, data=st.data())
def test_any_layer(anywhere, seed, data):
    torch.manual_seed(seed)
    kind = data.draw(st.sampled_from([*FLOAT_KINDS, "packed.int8", "rows.uint4"]))
    dtype = data.draw(st.sampled_from(FLOATS[:2] if anywhere.on_gpu else FLOATS))
    tokens, routes, width, inner = (data.draw(st.integers(1, most)) for most in (50, 9, 150, 70))
    up, down = (
        random_stack(kind, 3, *shape, dtype=dtype) for shape in [(2 * inner, width), (width, inner)]
    )
    x, ids = anywhere.sliced((tokens, width), dtype), random_ids(routes, tokens, 3, seed % 2).T
    gate = data.draw(st.sampled_from(["halves", "interleaved"]))
    check_mixed(anywhere, x, ids, torch.randn(ids.shape).to(dtype), up, down, gate=gate)


@pytest.mark.parametrize("scheme", ["bf16", "w8a8", "block_fp8", "w4a8", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 100])
def test_the_same_bits_at_any_thread_count(cpu, scheme, tokens):
    given = layer(cpu, scheme, tokens, skewed=True, width=256, inner=128)
    at_thread_counts(lambda: mix(torch.zeros(tokens, 256), **given), (1, 2, 7))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_scratch_stays_bounded_at_32768_tokens():
    """A row of results for each route would take 256 MiB."""
    up, down = random_stack("packed.float", 8, 32, 512), random_stack("packed.float", 8, 512, 16)
    x, ids = torch.randn(32768, 512, dtype=torch.bfloat16), random_ids(32768, 8, 8, skewed=True)
    out = torch.ones_like(x)

    def growth():  # Each thread keeps its own scratch, so a new one starts with none.
        before = resident_bytes()
        mix(out, up, down, x=x, ids=ids)
        return resident_bytes() - before

    torch.set_num_threads(2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(growth).result() < 64 << 20
    assert_mixed(out[::61], x[::61], ids[::61], None, up, down, on_gpu=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.tensor([[0], [3]])}, "`ids` must be below 3, got 3 at index 1"),
        ({"ids": torch.tensor([0, 1])}, r"`ids` must have shape \[2, any\]"),
        ({"route_weights": torch.ones(2, 2)}, r"`route_weights` must have shape \[2, 1\]"),
        ({"up_codes": torch.ones(3, 7, 16)}, "`up_codes` must "),
        ({"up_codes": torch.ones(3, 8, 15)}, "`up_codes` must have shape"),
        ({"down_codes": torch.ones(3, 16, 8)}, "`down_codes` must have shape"),
        ({"down_codes": torch.ones(2, 16, 4)}, "`down_codes` must have shape"),
        ({"up_bias": torch.ones(3, 4)}, "`up_bias` must have shape"),
        ({"down_scales": torch.ones(3, 16)}, "`down_scales` must be left out"),
        ({"x_group_size": 32}, "`x_group_size` must be left out without an `x_code`"),
        ({"first_expert": -2}, "`first_expert` must be"),
        ({"activation": "swiglu_oai", "gate": "none"}, "`gate` must"),
    ],
)
def test_bad_arguments(change, message):
    given = {"out": torch.zeros(2, 16), "x": torch.ones(2, 16), "ids": torch.tensor([[0], [1]])}
    given |= {"up_codes": torch.ones(3, 8, 16), "down_codes": torch.ones(3, 16, 4)}
    with refused(f"^mix_experts: {message}", given["out"]):
        ops.mix_experts(**given | change)
