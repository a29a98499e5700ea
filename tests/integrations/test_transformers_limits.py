"""What `accelerate` gives up: the old weights, and whatever would go wrong without them."""

import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import tilewright
import tiny_models
from harness import refused
from tilewright.integrations.transformers._cache import CACHE_ARGUMENT
from tiny_models import FAMILIES, padded, pair, tokens


def live_bytes():
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.layout is torch.strided)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize(
    ("family", "tied"), [("qwen2", False), ("llama", True), ("gemma3", True), ("mixtral", False)]
)
def test_no_second_copy_of_the_weights(family, tied):
    gc.collect()
    model = tiny_models.model(family, tie_word_embeddings=tied)
    smallest_matrix = 64 * 72 * 4
    before = live_bytes()
    tilewright.accelerate(model)
    assert abs(live_bytes() - before) < smallest_matrix


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "gpt_oss"])
def test_the_checkpoint_is_unmapped(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.save(tmp_path, family))
    tilewright.accelerate(model)
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    expected = tiny_models.model(family)(tokens(1, 9)).logits
    torch.testing.assert_close(model(tokens(1, 9)).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_del_frees_the_weights_at_once(family):
    model = tilewright.accelerate(tiny_models.model(family))
    model.generate(tokens(1, 3), max_new_tokens=2)
    layer = weakref.ref(model.get_decoder().layers[0])
    del model
    assert layer() is None


def ignore(*_):
    pass


_ACTIONS = {
    "train": ("be trained", lambda m, _: m.train()),
    "train the decoder": ("be trained", lambda m, _: m.model.train()),
    "unfreeze": ("be trained", lambda m, _: m.requires_grad_()),
    "checkpointing": ("be trained", lambda m, _: m.gradient_checkpointing_enable()),
    "gradients": ("gradients", lambda m, _: m(inputs_embeds=torch.ones(1, 2, 72).requires_grad_())),
    "head gradients": ("gradients", lambda m, _: m.lm_head(torch.ones(72).requires_grad_())),
    "save": ("be saved", lambda m, folder: m.save_pretrained(folder)),
    "save the decoder": ("be saved", lambda m, folder: m.model.save_pretrained(folder)),
    "state_dict": ("be saved", lambda m, _: m.state_dict()),
    "pickle": ("be saved", lambda m, _: pickle.dumps(m)),
    "load": ("load weights", lambda m, _: m.load_state_dict({}, strict=False)),
    "half": ("change dtype", lambda m, _: m.half()),
    "to dtype": ("change dtype", lambda m, _: m.to(torch.bfloat16)),
    "to device": ("or device", lambda m, _: m.to("meta")),
    "cast the decoder": ("change dtype", lambda m, _: m.model.half()),
    "resize": ("vocabulary", lambda m, _: m.resize_token_embeddings(300)),
    "tie": ("tie", lambda m, _: m.tie_weights()),
    "layer hook": ("hooks", lambda m, _: m.get_decoder().layers[0].register_forward_hook(ignore)),
    "norm hook": ("hooks", lambda m, _: m.get_decoder().norm.register_forward_pre_hook(ignore)),
}


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("action", _ACTIONS)
def test_what_cannot_work_raises_and_changes_nothing(family, action, tmp_path):
    model = tilewright.accelerate(tiny_models.model(family))

    def state():
        weights = [(each.dtype, each.device, each.requires_grad) for each in model.parameters()]
        modes = [module.training for module in model.modules()]
        return weights, modes, model.config.to_dict(), model(tokens(1, 5)).logits.tolist()

    before = state()
    cause, act = _ACTIONS[action]
    with refused(f"an accelerated model cannot .*{cause}", error=RuntimeError):
        act(model, tmp_path)
    assert state() == before
    assert not list(tmp_path.iterdir())


class Adapted(nn.Linear):
    pass


def last(model):
    return model.model.layers[-1]


_SPOILERS = {
    "hook": ("layers.1.mlp", lambda m: last(m).mlp.register_forward_hook(ignore)),
    "pre-hook": ("layers.1`", lambda m: last(m).register_forward_pre_hook(ignore)),
    "decoder hook": ("the decoder", lambda m: m.model.register_forward_hook(ignore)),
    "patched": ("layers.1.mlp", lambda m: setattr(last(m).mlp, "forward", lambda x: x)),
    "adapter": ("up_proj", lambda m: setattr(last(m).mlp, "up_proj", Adapted(72, 100))),
    "activation": ("act_fn", lambda m: setattr(last(m).mlp, "act_fn", nn.ReLU())),
    "mixed dtypes": ("torch.float16", lambda m: last(m).mlp.half()),
    "f64": ("torch.float64", lambda m: m.double()),
    "quantised": ("quantised", lambda m: setattr(m.config, "quantization_config", {"bits": 4})),
    "attention": ("'own'", lambda m: setattr(m.config, "_attn_implementation", "own")),
    "experts": ("'own'", lambda m: setattr(m.config, "_experts_implementation", "own")),
    "pruned": (
        "layers.1.self_attn.q_proj",
        lambda m: setattr(last(m).self_attn, "q_proj", nn.Linear(72, 64)),
    ),
}


def assert_refused_unchanged(model, cause):
    modules = [(module, dict(vars(module))) for module in model.train().modules()]
    with refused(cause, *(each.data for each in model.parameters())):
        tilewright.accelerate(model)
    assert [(module, vars(module)) for module in model.modules()] == modules
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("spoiler", _SPOILERS)
def test_an_altered_model_is_refused(spoiler):
    model = tiny_models.model("llama")
    cause, spoil = _SPOILERS[spoiler]
    spoil(model)
    assert_refused_unchanged(model, cause)


def test_a_patched_class_is_refused(monkeypatch):
    model = tiny_models.model("llama")
    monkeypatch.setattr(type(last(model).mlp), "forward", lambda self, x: x)
    assert_refused_unchanged(model, "layers.0.mlp")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {}, "got model type 'gemma2'"),
        ("llama", {"hidden_act": "mish"}, "activation 'mish'"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("qwen3", {"num_key_value_heads": 3}, "cannot share"),
        ("llama", {"num_hidden_layers": 0}, "layer"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_an_unsupported_model_is_refused(family, changes, cause):
    assert_refused_unchanged(tiny_models.model(family, **changes), cause)


def test_only_whole_transformers_models_with_weights_are_taken():
    with refused("takes a transformers model, got Linear", error=TypeError):
        tilewright.accelerate(nn.Linear(2, 2))
    with refused("on meta"):
        tilewright.accelerate(tiny_models.model("llama").to("meta"))
    with refused("already accelerated"):
        tilewright.accelerate(pair("llama")[1].model)


_BAD_INPUTS = {
    "id past the vocabulary": ("260", {"input_ids": torch.tensor([[260], [5]])}),
    "negative id": ("-100", {"input_ids": torch.tensor([[-100], [5]])}),
    "no tokens": ("at least one token", {"input_ids": tokens(2, 0)}),
    "no batch": (r"\[batch, tokens\]", {"input_ids": tokens(2)}),
    "another batch": ("holds 2 sequences", {"input_ids": tokens(3, 1)}),
    "short mask": ("attention_mask", {"attention_mask": torch.ones(2, 1)}),
    "4-d mask": ("attention_mask", {"attention_mask": torch.ones(2, 1, 1, 10)}),
    "changed mask": ("already in the cache", {"attention_mask": 1 - torch.eye(2, 10)}),
    "positions": ("position_ids", {"position_ids": torch.arange(10).unsqueeze(0)}),
    "attentions": ("attention weights", {"output_attentions": True}),
    "not causal": ("causal", {"is_causal": False}),
}


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("mistake", _BAD_INPUTS)
def test_bad_input_leaves_the_cache_as_it_was(family, mistake):
    stock, ours = pair(family)
    ids = tokens(2, 10)
    cache = {CACHE_ARGUMENT: ours(ids[:, :9], use_cache=True)[CACHE_ARGUMENT]}
    cause, changes = _BAD_INPUTS[mistake]
    with refused(cause):
        ours(**{"input_ids": ids[:, 9:]} | cache | changes)
    got = ours(ids[:, 9:], **cache).logits
    torch.testing.assert_close(got, stock(ids).logits[:, 9:], atol=2e-4, rtol=0)


def test_bad_input_leaves_an_empty_cache_fit_for_any_model():
    stock, ours = pair("llama")
    cache = {CACHE_ARGUMENT: transformers.DynamicCache()}
    with refused("attention_mask"):
        ours(tokens(1, 4), torch.ones(1, 3), **cache)
    assert stock(tokens(1, 4), **cache)[CACHE_ARGUMENT].get_seq_length() == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_generating_from_padding_is_refused(family):
    with refused("pad on the left"):
        pair(family)[1].generate(**padded(tokens(2, 5), [5, 3], "right"), max_new_tokens=1)


def test_attention_that_the_kernels_would_get_wrong_is_refused():
    ours, ids = pair("gemma3")[1], tokens(1, 12)
    with refused("padding between tokens"):
        ours(ids, attention_mask=torch.arange(12).unsqueeze(0) != 5)
    with refused("packed into one row"):
        ours(ids, position_ids=torch.arange(12).unsqueeze(0) % 6)
    with refused("text only"):
        ours(ids, pixel_values=torch.zeros(1, 3, 8, 8))


def test_foreign_caches_are_refused():
    stock, ours = pair("llama")
    ids = tokens(1, 4)
    with refused("another model filled"):
        ours(ids, **{CACHE_ARGUMENT: stock(ids)[CACHE_ARGUMENT]})
    with refused("cannot serve another model", error=RuntimeError):
        stock(ids, **{CACHE_ARGUMENT: ours(ids)[CACHE_ARGUMENT]})
    with refused("leave `cache_implementation` unset"):
        ours.generate(ids, max_new_tokens=2, cache_implementation="static")
