import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Memory, assert_rounded, at_thread_counts, bits, refused, seeds
from projections import CACHES, MODES, OUTPUTS, Projection, Sizes, check_head_linear
from tilewright import ops

HALVES = [torch.bfloat16, torch.float16]
LAYOUTS = ["columns", "rows", "strips"]
fewer = settings(max_examples=settings().max_examples // 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_head_linear(anywhere, layout):
    check_head_linear(anywhere, 1, 4, 128, 512, torch.bfloat16, layout)
    check_head_linear(anywhere, 70, 2, 530, 128, torch.float16, layout)


@fewer
@given(
    seed=seeds,
    sizes=st.tuples(
        st.integers(1, 40), st.integers(1, 5), st.integers(1, 300), st.integers(1, 150)
    ),
    dtype=st.sampled_from(HALVES),
    layout=st.sampled_from(LAYOUTS),
)
def test_head_linear_at_any_sizes(anywhere, seed, sizes, dtype, layout):
    torch.manual_seed(seed)
    check_head_linear(anywhere, *sizes, dtype, layout)


def test_head_linear_in_f32_between_transposed_views(cpu):
    x, weight, out = (
        cpu.random((3, 5, 20), torch.float32),
        cpu.random((3, 20, 33), torch.float32),
        cpu.poisoned((3, 5, 33), torch.float32),
    )
    ops.head_linear(out.transpose(0, 1), x.transpose(0, 1), weight)
    assert_rounded(out, x.double() @ weight.double(), slack=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(anywhere, mode):
    for cache, dtype, tokens in zip(CACHES, (*HALVES, torch.bfloat16), (1, 19, 70), strict=True):
        Projection(anywhere, tokens, mode, cache, dtype).run_and_check()


@fewer
@given(
    seed=seeds,
    tokens=st.integers(1, 20),
    mode=st.sampled_from(MODES),
    cache=st.sampled_from(CACHES),
    dtype=st.sampled_from(HALVES),
    sizes=st.builds(
        Sizes,
        hidden=st.integers(20, 700),
        rank=st.integers(20, 300),
        latent=st.integers(1, 100),
        rope=st.sampled_from([2, 10, 24, 64]),
        plain=st.integers(1, 70),
        heads=st.integers(1, 5),
        page_size=st.integers(1, 20),
    ),
)
def test_any_sizes(anywhere, seed, tokens, mode, cache, dtype, sizes):
    torch.manual_seed(seed)
    Projection(anywhere, tokens, mode, cache, dtype, sizes).run_and_check()


def test_many_tokens_long_rows_and_a_row_of_zeros(anywhere):
    Projection(anywhere, 2100, "static", "int8", sizes=Sizes(32, 32, 16, 8, 8, 2)).run_and_check()
    projection = Projection(anywhere, 3, "dynamic", "rows", sizes=Sizes(8300, 24, 16, 8, 8, 2))
    projection.arguments["x"][2] = 0
    projection.run_and_check()


def test_both_caches_may_be_slices_of_one(anywhere):
    projection = Projection(anywhere, 9, "float", "rows")
    caches = anywhere.poisoned((3, 8, 80), torch.bfloat16).split([64, 16], 2)
    projection.arguments["latent_cache"], projection.arguments["rope_cache"] = caches
    projection.arguments["x"] = anywhere.sliced((9, 200), torch.bfloat16)
    projection.run_and_check()


def test_bits_do_not_depend_on_threads(cpu):
    arguments = Projection(
        cpu, 100, "dynamic", "strips", sizes=Sizes(hidden=600, heads=9)
    ).arguments

    def compute():
        ops.project_latent(**arguments)
        return torch.cat([bits(arguments[name]) for name in OUTPUTS])

    at_thread_counts(compute, (1, 7))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": torch.full((5,), 16)}, "`slots` must be below 16"),
        ({"down_scales": None}, "`down_scales` must be given with an int8 weight"),
        ({"up_x_scale": None}, "`up_x_offset` must be left out without a scale of x"),
        ({"cache_scale": None}, "`cache_scale` must be given with an int8 `latent_cache`"),
        ({"query_scales": torch.ones(2)}, "`query_scales` must have shape"),
        ({"up_weight": torch.zeros(3, 143, 32, dtype=torch.int8)}, "`up_weight` must have shape"),
        ({"rope_cache": torch.zeros(2, 8, 15).bfloat16()}, "`rope_cache` must have shape"),
        ({"eps": -1.0}, "`eps` must be 0 or more"),
    ],
)
def test_bad_arguments(change, message):
    arguments = Projection(Memory("cpu"), 5, "static", "int8").arguments
    with refused(message, *(arguments[name] for name in OUTPUTS)):
        ops.project_latent(**arguments | change)
