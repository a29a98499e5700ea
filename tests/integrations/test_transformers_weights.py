"""`accelerate(model, weights=...)`, against stock models that hold the dequantised weights."""

import copy

import pytest
import torch

import dequantized_models
import tilewright
import tiny_models
from dequantized_models import KINDS
from harness import refused
from tiny_models import FAMILIES, RELATIVES, padded, tokens

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def quantized(family, kind, dtype=torch.float32, **changes):
    return tilewright.accelerate(tiny_models.model(family, dtype, **changes), weights=kind)


@each_kind
@pytest.mark.parametrize("family", FAMILIES | RELATIVES)
def test_logits_are_those_of_the_dequantised_model(family, kind):
    inputs = padded(tokens(2, 40), [40, 9], "left")
    real = inputs["attention_mask"].bool()
    ours, stock = quantized(family, kind), dequantized_models.model(family, kind)
    got, expected = (model(**inputs).logits[real] for model in (ours, stock))
    torch.testing.assert_close(got, expected, atol=3e-4, rtol=0)
    assert (got - tiny_models.model(family)(**inputs).logits[real]).abs().max() > 0.01
    assert ours.tilewright.weights == kind


@each_kind
@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
def test_16_bit_models_with_biases_and_a_tied_table(cpu, kind, dtype, most):
    changes = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    ours, ids = quantized("llama", kind, dtype, **changes), tokens(2, 30)
    expected = dequantized_models.model("llama", kind, dtype, **changes)(ids).logits
    assert (ours(ids).logits - expected).square().mean().sqrt() < most
    assert ours.lm_head.matrix is ours.model.embed_tokens.packed.matrix


@each_kind
def test_a_copy_generates_the_same_tokens(kind):
    ours, stock = quantized("qwen3", kind), dequantized_models.model("qwen3", kind)
    options = padded(tokens(2, 9), [9, 4], "left") | {"min_new_tokens": 12, "max_new_tokens": 12}
    assert torch.equal(copy.deepcopy(ours).generate(**options), stock.generate(**options))


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8.25), ("fp8", 8.25), ("int4", 4.75)])
def test_bits_for_each_weight(kind, bits):
    layer = quantized("llama", kind, hidden_size=128, intermediate_size=256).model.layers[0]
    parts = layer.core.feed_forward.gate_up.matrix.weight
    size = sum(each.untyped_storage().nbytes() for each in parts if isinstance(each, torch.Tensor))
    assert 8 * size == bits * 512 * 128


def test_bad_choices_change_nothing():
    model = tiny_models.model("llama")
    with refused(
        "`weights` must be 'int8', 'fp8', 'int4' or None, got 'int3'", *model.parameters()
    ):
        tilewright.accelerate(model, weights="int3")
    assert tilewright.accelerate(model, "int4") is tilewright.accelerate(model, "int4")
    with refused("already accelerated, with weights='int4'; load it again for 'fp8'"):
        tilewright.accelerate(model, "fp8")
