"""Bad values that only the GPU can see: nothing strays, and a later call names them."""

import math

import pytest
import torch

from calls import called, example, on_gpu, tensors_of
from tilewright import runtime

FAULTS = [
    ("advance_requests", "key_counts", 48, "`key_counts` must be 0 or more"),
    ("advance_requests", "page_table", 2**62, "`page_table` must give slots"),
    ("apply_penalties", "generated_tokens", 528, "token ids must be below"),
    ("apply_penalties", "repetition", 0, "`repetition` must be positive"),
    ("apply_penalties", "presence", math.inf, "must be finite"),
    ("combine_routes", "positions", 30, "`positions` must stay within"),
    ("copy_pages", "pairs", 5, "`pairs` must name pages"),
    ("dequantize_weight", "groups", 11, "`groups` must"),
    ("filter_logits", "top_p", 2, "`top_p` must be 0 to 1"),
    ("gather_columns", "columns", 528, "`columns` must stay within"),
    ("gather_packed_rows", "indices", 2**40, "`indices` must be below"),
    ("map_slots", "positions", 48, "`positions` must fall within"),
    ("map_slots", "query_starts", 99, "`query_starts` must ascend"),
    ("paged_attention", "key_counts", 65, "`key_counts` must be"),
    ("paged_attention", "key_counts", -1, "`key_counts` must be"),
    ("paged_attention", "page_table", 4, "`page_table` must name pages"),
    ("paged_attention", "page_table", -1, "`page_table` must name pages"),
    ("paged_attention", "query_starts", 99, "must ascend"),
    ("permute_quantize", "ids", 2, "`ids` must name rows"),
    ("permute_quantize", "order", 2**40, "`order` must name routes"),
    ("permute_rows", "order", 10, "`order` must name routes"),
    ("project_latent", "slots", 14, "`slots` must be below"),
    ("quantized_linear", "groups", -1, "`groups` must"),
    ("quantized_linear", "groups", 2**40, "`groups` must"),
    ("quantized_linear", "order", -1, "`order` must"),
    ("quantized_linear", "order", 528, "`order` must"),
    ("repack_weight", "order", 2**40, "`order` must"),
    ("rotary", "positions", 2**40, "`positions` must stay within"),
    ("sample", "temperature", -1, "`temperature` must be finite and 0 or more"),
    ("select_keys", "key_counts", 2**40, "`key_counts` must be"),
    ("select_keys", "page_table", -1, "`page_table` must name pages"),
    ("select_keys", "query_ends", 1, "must never fall"),
    ("sort_routes", "ids", 2**32, "`ids` must be below"),
    ("sparse_attention", "page_table", 4, "`indices` must"),
    ("store_latent", "slots", 10, "`slots` must be below"),
    ("transpose_pages", "pages", -1, "`pages` must name pages"),
    ("unsort_routes", "total", 21, "`total` must stay within"),
    ("write_kv_cache", "slots", 80, "`slots` must be below"),
    ("write_latent_cache", "slots", 2**40, "`slots` must be below"),
]


@pytest.mark.parametrize(("op", "name", "value", "rule"), FAULTS)
def test_the_next_call_reports_it_once_and_does_nothing_else(gpu, op, name, value, rule):
    arguments = example(op)
    arguments[name][-1] = value
    called(op, arguments | {key: gpu.put(tensor) for key, tensor in tensors_of(arguments).items()})
    later = on_gpu(example("activate"))
    before = later["out"].clone()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"^activate: an earlier call on the GPU .*{rule}.*, got"):
        called("activate", later)
    assert torch.equal(later["out"], before)
    called("activate", later)


@pytest.mark.usefixtures("gpu")
def test_asking_for_faults_gives_the_value():
    arguments = example("write_kv_cache")
    arguments["slots"][2] = 123456789012
    called("write_kv_cache", on_gpu(arguments))
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"write_kv_cache: `slots` must .*, got 123456789012$"):
        runtime.check_cuda_faults()


@pytest.mark.usefixtures("gpu")
def test_a_head_mapping_must_name_heads_of_the_cache():
    mapping = {"head_mapping": torch.tensor([0, 0, 1, 1, 2, 3])}
    called("paged_attention", on_gpu(example("paged_attention") | mapping))
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"`head_mapping` must name heads of the cache, got 3$"):
        runtime.check_cuda_faults()
