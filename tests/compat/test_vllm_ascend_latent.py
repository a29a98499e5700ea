import pytest
import torch

from harness import Memory, assert_rounded, is_poison, refused
from projections import CACHES, MODES, OUTPUTS, Projection, Sizes, in_strips
from tilewright.compat import vllm_ascend as layer

QUANT_MODES = dict(zip(MODES, ["no_quant", None, "per_tensor_quant_asymm"], strict=True))
CACHE_MODES = dict(zip(CACHES, [None, "nzcache", "int8_nzcache"], strict=True))


def arguments_for(projection, cache):
    """In order. What a mode does not use is a placeholder, as callers pass."""
    given, unused = projection.arguments, torch.ones(1)
    sizes = projection.sizes

    def own(name):
        return unused if given.get(name) is None else given[name]

    def descale(name):
        if projection.mode != "static" or projection.dtype is not torch.float16:
            return own(name)
        return given[name].view(torch.int32).long() + (77 << 32)

    caches = (
        given["latent_cache"].view(-1, 128, 1, sizes.latent),
        given["rope_cache"].view(-1, 128, 1, sizes.rope),
    )
    return {
        "hiddenState": given["x"],
        "wdqkv": given["down_weight"][None],
        "descale0": descale("down_scales"),
        "gamma1": given["query_norm"],
        "beta1": own("query_bias"),
        "wuq": given["up_weight"][None],
        "descale1": descale("up_scales"),
        "gamma2": given["latent_norm"],
        "cos": given["cos"],
        "sin": given["sin"],
        "wuk": given["head_weight"],
        "kv_cache": caches[0],
        "kv_cache_rope": caches[1],
        "slotmapping": given["slots"],
        "quant_scale0": own("down_x_scale"),
        "quant_offset0": own("down_x_offset"),
        "bias0": own("down_bias"),
        "quant_scale1": own("up_x_scale"),
        "quant_offset1": own("up_x_offset"),
        "bias1": own("up_bias"),
        "ctkv_scale": own("cache_scale"),
        "q_nope_scale": own("query_scales"),
        "cache_mode": CACHE_MODES[cache],
        "quant_mode": QUANT_MODES[projection.mode],
        "enable_inner_out": True,
        "q_out0": given["query_latent"],
        "kv_cache_out0": caches[0],
        "q_out1": given["query_rope"],
        "kv_cache_out1": caches[1],
        "inner_out": given["normed_query"],
    }


@pytest.mark.parametrize("anywhere", ["avx2", "cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("mode", MODES)
def test_mla_preprocess(anywhere, mode, cache, dtype):
    projection = Projection(anywhere, 7, mode, cache, dtype, Sizes(rope=32, page_size=128))
    arguments = list(arguments_for(projection, cache).values())
    returned = layer.mla_preprocess(*arguments)
    assert all(got is out for got, out in zip(returned, arguments[-5:], strict=True))
    projection.check()


def test_inner_out_is_left_alone_by_default():
    projection = Projection(Memory("cpu"), 3, "dynamic", "rows", sizes=Sizes(page_size=128))
    layer.mla_preprocess(**arguments_for(projection, "rows") | {"enable_inner_out": None})
    assert is_poison(projection.arguments["normed_query"])
    assert projection.arguments["query_latent"].isfinite().all()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"quant_mode": "per_token_quant_asymm"}, "quant_mode"),
        ({"cache_mode": "kvcache"}, "cache_mode"),
        ({"quant_mode": "no_quant"}, "wdqkv"),
        ({"cache_mode": "nzcache"}, "q_out0"),
        ({"descale1": None}, "descale1"),
        ({"quant_scale0": None}, "quant_scale0"),
        ({"ctkv_scale": None}, "ctkv_scale"),
        ({"kv_cache_out1": torch.zeros(3, 16, 1, 16).bfloat16()}, "kv_cache_out1"),
    ],
)
def test_bad_preprocessing(change, name):
    projection = Projection(Memory("cpu"), 3, "static", "int8", sizes=Sizes(page_size=128))
    with refused(f"mla_preprocess: `{name}` must", *map(projection.arguments.get, OUTPUTS)):
        layer.mla_preprocess(**arguments_for(projection, "int8") | change)


@pytest.mark.parametrize("mode", [None, "NZ"])
def test_batch_matmul_transpose(anywhere, mode):
    a, b = anywhere.random((5, 3, 48), torch.float16), anywhere.random((3, 48, 80), torch.float16)
    c = anywhere.poisoned((5, 3, 80), torch.float16)
    given = in_strips(b) if mode else b
    with refused("`quant_mode` must", c):
        layer.batch_matmul_transpose(a, given, c, mode, "per_tensor")
    with refused("`tensor_b` must", c):
        layer.batch_matmul_transpose(a, given, c, "ND" if mode else "NZ")
    assert layer.batch_matmul_transpose(a, given, c, mode, "per_token_symm") is None
    assert_rounded(c, torch.einsum("mhk,hkn->mhn", a.double(), b.double()), slack=2e-5)
