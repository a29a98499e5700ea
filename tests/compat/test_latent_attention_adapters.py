import pytest
import torch

from harness import each_device, each_float, refused
from paged import Batch
from selected import Selected
from tilewright.compat import sglang, vllm_ascend, vllm_cpu

LENGTHS = [(3, 48), (1, 20), (2, 1)]


@each_device
@each_float
def test_mla_decode_kvcache(anywhere, dtype):
    batch = Batch(anywhere, [(1, 70), (1, 3)], (8, 1), (576, 512), dtype=dtype, layout="hnd")
    cache, out = batch.make_latent().caches[0][:, 0], batch.new_output(dtype, 512)
    vllm_cpu.mla_decode_kvcache(out, batch.query, cache, 0.05, batch.page_table, batch.key_counts)
    batch.verify(out, scale=0.05)


def ascend_call(memory, layout_query, layout_kv, lengths=LENGTHS, form="rope", sparse_mode=3):
    """The arguments, and a check of their result."""
    batched = layout_query == "BSND"
    call = Selected(
        memory, 9 if batched else 6, 4, 12, form, page_size=48 if layout_kv == "BSND" else 16
    )
    call.in_requests(lengths, layout_kv != "TND", batched, 2, sparse_mode == 3)
    given, selected = call.arguments()

    def as_queries(tensor):
        return tensor.unflatten(0, (3, 3)) if batched else tensor

    def as_keys(cache):
        if layout_kv == "BSND":
            cache = cache[given["page_table"][:, 0]]
        return (cache.flatten(0, 1) if layout_kv == "TND" else cache).unsqueeze(-2)

    arguments = {
        "query": as_queries(given["query"]),
        "key": as_keys(given["key_cache"]),
        "value": as_keys(given["value_cache"]),
        "sparse_indices": as_queries(given["indices"].unsqueeze(1)),
        "scale_value": 0.05,
        "sparse_block_size": 2,
        "block_table": given["page_table"] if layout_kv == "PA_BSND" else None,
        "actual_seq_lengths_query": given["query_counts"] if batched else given["query_starts"][1:],
        "actual_seq_lengths_kv": given["key_starts"][1:]
        if layout_kv == "TND"
        else given["key_counts"],
        "layout_query": layout_query,
        "layout_kv": layout_kv,
        "sparse_mode": sparse_mode,
    }
    if form != "latent":
        arguments["query_rope"] = as_queries(given["query_rope"])
        arguments["key_rope"] = as_keys(given["rope_cache"])

    def verify(out):
        assert out.shape[:-1] == arguments["query"].shape[:-1]
        call.verify(out.flatten(0, -3), None, selected, 0.05)

    return arguments, verify


@each_device
@pytest.mark.parametrize(("form", "sparse_mode"), [("rope", 3), ("apart", 0)])
@pytest.mark.parametrize(
    "layouts", [("BSND", "BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("TND", "PA_BSND")], ids=str
)
def test_sparse_flash_attention(anywhere, layouts, form, sparse_mode):
    arguments, verify = ascend_call(anywhere, *layouts, form=form, sparse_mode=sparse_mode)
    verify(vllm_ascend.npu_sparse_flash_attention(**arguments))


@each_device
def test_sparse_flash_attention_without_lengths_or_rope(anywhere):
    arguments, verify = ascend_call(anywhere, "BSND", "BSND", [(3, 48)] * 3, "latent")
    del arguments["actual_seq_lengths_query"], arguments["actual_seq_lengths_kv"]
    verify(vllm_ascend.npu_sparse_flash_attention(**arguments))


@each_device
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sparse_mode", 1),
        ("layout_kv", "BSND"),
        ("block_table", None),
        ("actual_seq_lengths_kv", None),
        ("sparse_indices", torch.zeros(6, 2, 12)),
    ],
)
def test_sparse_flash_attention_refuses(anywhere, name, value):
    arguments, _ = ascend_call(anywhere, "TND", "PA_BSND")
    with refused(f"^npu_sparse_flash_attention: `{name}` must"):
        vllm_ascend.npu_sparse_flash_attention(**arguments | {name: value})


def as_tokens(pages, page_size):
    return pages[:, : 584 * page_size].view(-1, page_size, 1, 584).view(torch.float8_e4m3fn)


@each_device
def test_flash_mla_reads_two_packed_caches(anywhere):
    counts, sinks = torch.tensor([[50, 0, 0], [70, 9, 0]], dtype=torch.int32), torch.randn(8)
    call = Selected(anywhere, 6, 8, 64, "packed", page_size=64)
    given, selected = call.add_extra(70, 2).arguments(
        index_counts=counts[0], extra_counts=counts[1]
    )
    arguments = (given["query"].unflatten(0, (3, 2)), as_tokens(given["key_cache"], 64), None, None)
    options = {
        "indices": given["indices"].view(3, 2, -1),
        "attn_sink": sinks,
        "extra_k_cache": as_tokens(given["extra_cache"], 2),
        "extra_indices_in_kvcache": given["extra_indices"].view(3, 2, -1),
        "topk_length": counts[0],
        "extra_topk_length": counts[1],
    }
    plan = sglang.get_mla_metadata()
    out, total = sglang.flash_mla_with_kvcache(
        *arguments, 512, *plan, is_fp8_kvcache=True, **options
    )
    assert (out.shape, total.shape) == ((3, 2, 8, 512), (3, 8, 2))
    call.verify(out.flatten(0, 1), total.mT.flatten(0, 1), selected, sinks=sinks)

    with refused("only sparse decode"):
        sglang.flash_mla_with_kvcache(*arguments, 512, *plan, **options)
    with refused("`q` must have shape"):
        sglang.flash_mla_with_kvcache(*arguments, 448, *plan, is_fp8_kvcache=True, **options)
