import pytest
import torch

import adapters
from harness import refused
from indexed import DTYPES, Request, joined, lengths, padded, paged
from tilewright.compat import vllm_ascend as layer

LAYOUTS = [("BSND", "BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("TND", "PA_BSND")]


def arguments_for(requests, layout_query, layout_key):
    def laid_out(name, layout, length):
        return joined(requests, name) if layout == "TND" else padded(requests, name, length)

    def counted(name, layout):
        return (
            lengths(requests, name).cumsum(0).int() if layout == "TND" else lengths(requests, name)
        )

    query, weights, query_scales = (
        laid_out(name, layout_query, 5) for name in ("query", "weights", "query_scales")
    )
    keys, key_scales, table = (
        laid_out("keys", layout_key, 90),
        laid_out("key_scales", layout_key, 90),
        None,
    )
    if layout_key == "PA_BSND":
        keys, key_scales, table = paged(requests, 16)
    arguments = {"query": query, "key": keys.unsqueeze(-2), "weights": weights}
    if key_scales is not None:
        arguments |= {
            "query_dequant_scale": query_scales,
            "key_dequant_scale": key_scales[..., None],
        }
    return arguments | {
        "actual_seq_lengths_query": counted("query", layout_query),
        "actual_seq_lengths_key": counted("keys", layout_key),
        "block_table": table,
        "layout_query": layout_query,
        "layout_key": layout_key,
    }


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize("layouts", LAYOUTS, ids=str)
def test_each_layout(anywhere, dtype, layouts):
    function = (
        layer.npu_lightning_indexer_quant if dtype is torch.int8 else layer.npu_lightning_indexer
    )
    requests = [Request(*n, 8, 32, dtype) for n in [(3, 90), (5, 4), (1, 33)]]
    for mode in (0, 3):
        out = function(**arguments_for(requests, *layouts), sparse_count=40, sparse_mode=mode)
        assert out.shape == ((9, 1, 40) if layouts[0] == "TND" else (3, 5, 1, 40))
        parts = out.split([3, 5, 1]) if layouts[0] == "TND" else out
        for request, rows in zip(requests, parts, strict=True):
            request.check(rows[: len(request.query), 0], causal=mode == 3)
            assert (rows[len(request.query) :] == -1).all()


def test_defaults_and_compiling():
    request = Request(4, 50, 3, 16, torch.float16)
    tensors = request.query[None], request.keys[None, :, None], request.weights[None]
    out = layer.npu_lightning_indexer(*tensors)
    assert out.shape == (1, 4, 1, 2048)
    request.check(out[0, :, 0])
    adapters.check_compiles(lambda *given: [layer.npu_lightning_indexer(*given)], *tensors)


@pytest.mark.parametrize(
    "change",
    [
        {"layout_query": "PA_BSND"},
        {"layout_key": "BSND"},
        {"sparse_mode": 2},
        {"sparse_count": 0},
        {"block_table": None},
        {"actual_seq_lengths_query": None},
        {"actual_seq_lengths_key": None},
        {"key": torch.zeros(2, 16, 2, 32, dtype=torch.int8)},
        {"query": torch.zeros(0, 8, 32, dtype=torch.int8)},
        {"weights": torch.zeros(3, 7)},
        {"key_quant_mode": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments(change):
    arguments = arguments_for([Request(3, 20, 8, 32, torch.int8)], "TND", "PA_BSND")
    with refused(f"npu_lightning_indexer_quant: `{next(iter(change))}` must"):
        layer.npu_lightning_indexer_quant(**arguments | change)
