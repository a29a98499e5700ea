"""What is particular to mixtures of experts under `accelerate`."""

import copy
import gc
from pathlib import Path

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import mxfp4_models
import tilewright
import tiny_models
from harness import refused
from tiny_models import padded, pair, tokens


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_router_logits_and_the_balancing_loss(family):
    inputs = padded(tokens(2, 12), [12, 7], "right")
    real = inputs["attention_mask"].bool().flatten()
    expected, got = (model(**inputs, output_router_logits=True) for model in pair(family))
    assert type(got) is type(expected)
    assert_close(*(torch.stack(each.router_logits)[:, real] for each in (got, expected)))
    assert_close(got.aux_loss, expected.aux_loss)


def test_gpt_oss_keeps_its_own_slope_and_limit():
    stock, ours = (tiny_models.model("gpt_oss") for _ in range(2))
    for layer in (*stock.model.layers, *ours.model.layers):
        layer.mlp.experts.alpha, layer.mlp.experts.limit = 0.5, 0.75
    assert_close(tilewright.accelerate(ours)(tokens(2, 9)).logits, stock(tokens(2, 9)).logits)


def test_gpt_oss_in_f16_whose_norms_load_as_f32(tmp_path):
    ids, changes = tokens(2, 30), tiny_models.every_route("gpt_oss")
    folder = tiny_models.save(tmp_path, "gpt_oss", **changes)
    ours = tilewright.from_pretrained(folder, dtype=torch.float16)
    errors = ours(ids).logits - tiny_models.model("gpt_oss", **changes)(ids).logits
    assert ours.dtype is torch.float16
    assert errors.square().mean().sqrt() < 0.005


def test_mxfp4_stays_in_its_own_bits(tmp_path):
    reference = mxfp4_models.save(tmp_path)
    expected = reference(tokens(2, 40)).logits
    assert_close(tilewright.accelerate(reference)(tokens(2, 40)).logits, expected)
    ours = tilewright.from_pretrained(tmp_path, dtype="float32")
    assert isinstance(ours, transformers.GptOssForCausalLM)
    assert_close(ours(tokens(2, 40)).logits, expected)

    ours = tilewright.from_pretrained(tmp_path, weights="int8")
    experts = ours.model.layers[0].core.feed_forward.experts
    assert 8 * sum(each.nbytes for each in experts.up.weight[:2]) == 4.25 * 5 * 192 * 64
    assert copy.deepcopy(ours).model.layers[0].core.feed_forward.experts is experts
    del reference
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_other_quantised_checkpoints_are_refused(tmp_path):
    tiny_models.mark_quantized(tiny_models.save(tmp_path, "mixtral"), {"quant_method": "mxfp4"})
    with refused("quantised checkpoints only in vLLM"):
        tilewright.from_pretrained(tmp_path)


class PeakBytes(TorchDispatchMode):
    """The most that the given tensors, and those made since, have held at once."""

    def __init__(self, tensors):
        super().__init__()
        self.live, self.peak = {}, 0
        self.count(tensors)

    def count(self, tensors):
        for storage in (each.untyped_storage() for each in tensors if torch.is_tensor(each)):
            self.live[StorageWeakRef(storage)] = storage.nbytes()
        self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.live.values()))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.count([result])
        return result


@pytest.mark.parametrize(("family", "weights"), [("mixtral", None), ("gpt_oss", "int4")])
def test_packing_needs_room_for_about_one_more_layer(family, weights):
    model = tiny_models.model(family, num_hidden_layers=4, layer_types=None)
    layer_bytes = sum(each.nbytes for each in model.model.layers[0].parameters())
    with PeakBytes(model.parameters()) as memory:
        before = memory.peak
        tilewright.accelerate(model, weights)
    assert 0 < memory.peak - before < (0.5 if weights else 1.25) * layer_bytes
