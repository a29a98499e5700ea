"""A small case of each CUDA kernel. `tools/sanitize.sh` runs these under compute-sanitizer."""

import pytest
import torch

from calls import assert_same_tensors, called, each_op, example, on_gpu, tensors_of
from harness import assert_same_bits
from indexed import DTYPES, Request, check_selection
from paged import Batch
from projections import CACHES, MODES, Projection, Sizes, check_head_linear
from quantized import each_kind, usual_weight
from quantized_products import check_rows, inputs_of
from routes import random_ids
from selected import Selected
from stacks import check_mixed, exact_inputs, random_stack
from tilewright import ops

E4M3 = torch.float8_e4m3fn


@each_op
@pytest.mark.usefixtures("gpu")
def test_agrees_with_the_cpu(op):
    def arguments():  # Each back end has its own packed order.
        return {name: value for name, value in example(op).items() if name != "layout"}

    got, expected = called(op, on_gpu(arguments())), called(op, arguments())
    if op == "pack_weight":
        expected["packed"] = expected["weight"]
    if op == "gather_packed_rows":
        expected["out"] = expected["packed"][expected["indices"]]
    for name, tensor in tensors_of(expected).items():
        if tensor.dtype in (torch.bfloat16, torch.float32):
            torch.testing.assert_close(got[name].cpu(), tensor, rtol=2**-6, atol=2**-7)
        elif op.endswith("_quantize"):  # The first step may differ in its last bit.
            torch.testing.assert_close(got[name].cpu().int(), tensor.int(), rtol=0, atol=2)
        else:
            assert_same_bits(got[name], tensor)


@pytest.mark.usefixtures("gpu")
def test_quantizing_a_tensor_across_blocks():
    out, x = torch.zeros(40, 1008, dtype=E4M3), torch.randn(40, 1008)
    arguments = {"out": out, "x": x, "scales": torch.zeros(1)}
    assert_same_tensors(called("quantize", on_gpu(arguments)), called("quantize", arguments))


@pytest.mark.parametrize("anywhere", ["cuda", "cuda_prefill"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "size", "page_size"),
    [
        (torch.bfloat16, None, 128, 16),
        (torch.float16, None, 64, 5),
        (torch.bfloat16, E4M3, 128, 16),
        (torch.bfloat16, None, 256, 32),
        (E4M3, None, 128, 16),
    ],
    ids=str,
)
def test_attention(anywhere, dtype, cache_dtype, size, page_size):
    lengths = [(1, 700), (40, 1190), (70, 70)]
    Batch(anywhere, lengths, (4, 2), (size, size), page_size, dtype, cache_dtype).check()


@pytest.mark.parametrize("anywhere", ["cuda"], indirect=True)
@pytest.mark.parametrize("heads", [16, 128])
def test_latent_and_sparse_attention(anywhere, heads):
    lengths = [(1, 700), (2, 70)]
    Batch(anywhere, lengths, (heads, 1), (576, 512), 16, layout="hnd").make_latent().check()
    for form in ("latent", "rope", "packed"):
        Selected(anywhere, 3, heads, 150, form).check()


@pytest.mark.parametrize("anywhere", ["cuda"], indirect=True)
@each_kind
def test_quantized_linear(anywhere, kind):
    for group_size, x_kind in zip((128, 0), inputs_of(kind)[::4], strict=False):
        check_rows(anywhere, usual_weight(kind, 144, 384, group_size), x_kind, (3, 130))


@pytest.mark.parametrize("anywhere", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "x_code"),
    [
        ("rows.float", "none"),
        ("columns.float", "none"),
        ("packed.uint4", "none"),
        ("packed.e2m1", "none"),
        ("packed.int8", "int8"),
        ("rows.e4m3", "e4m3"),
    ],
)
def test_mix_experts(anywhere, kind, x_code):
    up, down = (random_stack(kind, 3, *shape, 64) for shape in [(256, 192), (192, 128)])
    for tokens in (2, 150):
        x, ids = exact_inputs(tokens, 192, x_code), random_ids(tokens, 2, 3, skewed=True)
        check_mixed(anywhere, x, ids, torch.rand(tokens, 2), up, down, x_code=x_code)


@pytest.mark.parametrize("anywhere", ["cuda"], indirect=True)
@pytest.mark.parametrize("page_size", [8, 16, 32])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3, torch.float32], ids=str)
def test_classic_attention(anywhere, cache_dtype, page_size):
    lengths, options = [(1, 700), (3, 1190)], {"cache_dtype": cache_dtype, "layout": "hnd"}
    batch = Batch(anywhere, lengths, (4, 2), (80, 80), page_size, **options).make_classic()
    batch.check(window=333, head_mapping=torch.tensor([1, 0, 0, 0]))
    batch.check(pattern_block=32, local_blocks=2, vertical_stride=5, head_phase=1)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_writing_classic_pages(dtype):
    chunk, key = 16 // dtype.itemsize, torch.randn(20, 2, 48).bfloat16()
    arguments = {
        "key_cache": torch.zeros(2, 2, 48 // chunk, 16, chunk, dtype=dtype),
        "value_cache": torch.zeros(2, 2, 48, 16, dtype=dtype),
    }
    arguments |= {"key": key, "value": key, "slots": torch.randperm(32)[:20]}
    if dtype is torch.int8:
        arguments |= {f"{name}_slot_scales": torch.zeros(2, 2, 16) for name in ("key", "value")}
    op = "write_kv_cache"
    assert_same_tensors(called(op, on_gpu(arguments)), called(op, arguments))


@pytest.mark.usefixtures("gpu")
def test_sorting_across_blocks_and_windows():
    arguments = {
        "order": torch.zeros(13000).int(),
        "ids": random_ids(4500, 2, 1100),
        "experts": 1100,
    }
    arguments |= {"block_size": 4, "positions": torch.zeros(4500, 2).int()}
    assert_same_tensors(called("sort_routes", on_gpu(arguments)), called("sort_routes", arguments))


@pytest.mark.usefixtures("gpu")
def test_sampling_across_a_cluster():
    logits, keys = (3 * torch.randn(2, 70001)).bfloat16(), torch.arange(2)
    options = {"top_k": torch.tensor([500, 0]), "top_p": torch.tensor([0.8, 0.9])}
    arguments = {"tokens": keys.clone(), "logits": logits, "seeds": keys, "steps": keys} | options
    tokens = called("sample", on_gpu(arguments))["tokens"].cpu()
    ops.filter_logits(logits, logits, **options)
    assert logits[keys, tokens].isfinite().all()


@pytest.mark.parametrize("anywhere", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_indexer(anywhere, dtype):
    requests = [Request(*n, 64, 128, dtype, exact=False) for n in [(1, 33000), (13, 5000)]]
    check_selection(anywhere, requests, 2048, 64)


@pytest.mark.parametrize("anywhere", ["cuda"], indirect=True)
@pytest.mark.parametrize(("mode", "cache"), list(zip(MODES, CACHES, strict=True)))
def test_latent_projection(anywhere, mode, cache):
    for tokens in (2, 300):
        sizes = Sizes(7168, 1536, 512, 64, 128, 16, 128)
        Projection(anywhere, tokens, mode, cache, sizes=sizes).run_and_check()
        check_head_linear(anywhere, tokens, 3, 128, 512, torch.bfloat16, "strips")
