"""An accelerated model's forward pass, against stock transformers."""

import copy

import pytest
import torch
import transformers

import tilewright
import tiny_models
from harness import CPU_LEVELS
from tilewright import runtime
from tiny_models import FAMILIES, RELATIVES, padded, pair, tokens

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES | RELATIVES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches(family, side):
    stock, ours = pair(family)
    inputs = padded(tokens(5, 70), [70, 33, 32, 1, 0], side)
    real = inputs["attention_mask"].bool()
    for use_cache in (True, False):
        logits = ours(**inputs, use_cache=use_cache).logits
        assert_close(logits[real], stock(**inputs).logits[real])
        assert not logits[~real].any()


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_error_at_each_level_is_within_stocks(family, dtype):
    ids = tokens(2, 70)
    changes = tiny_models.every_route(family)
    exact = tiny_models.model(family, **changes)(ids).logits
    stock, ours = pair(family, dtype, **changes)
    allowed = 1.25 * (stock(ids).logits - exact).square().mean().sqrt() + 1e-5
    for isa in CPU_LEVELS:
        runtime.set_isa(isa)
        logits = ours(ids).logits
        assert logits.dtype is dtype
        assert (logits - exact).square().mean().sqrt() <= allowed, isa


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
_VARIANTS = {
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 16}),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SCALED)),
    "yarn": ("qwen2", rope("yarn", **_SCALED)),
    "longrope": (
        "llama",
        rope("longrope", short_factor=[1.0] * 16, long_factor=[3.0] * 16, **_SCALED),
    ),
    "a rope for each layer type": (
        "gemma3",
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            }
        },
    ),
    "no window": ("mistral", {"sliding_window": None}),
    "window of 2": ("mistral", {"sliding_window": 2}),
    "window past a page": ("gemma3_text", {"sliding_window": 33}),
    "window turned off": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "window in later layers": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied": ("gemma3_text", {"tie_word_embeddings": False}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "biases before head norms": ("qwen3", {"attention_bias": True}),
    "capped logits": ("gemma3_text", {"final_logit_softcapping": 2.0}),
    "capped attention": ("gemma3_text", {"attn_logit_softcapping": 2.0}),
    "one kv head": ("llama", {"num_key_value_heads": 1, "head_dim": 18}),
    "no grouping": ("llama", {"num_key_value_heads": 4, "head_dim": 80}),
    "wide heads": ("llama", {"head_dim": 600}),
    "a dense layer, then experts": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "plain softmax": ("qwen3_moe", {"norm_topk_prob": False}),
    "window with experts": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
    "window with a shared expert": ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5}),
    "one expert": ("qwen2_moe", {"num_experts": 1, "num_experts_per_tok": 1}),
    "all experts, with gelu": ("mixtral", {"num_experts_per_tok": 5, "hidden_act": "gelu"}),
    **{
        name: ("llama", {"hidden_act": name})
        for name in ("swish", "gelu", "gelu_new", "gelu_fast", "quick_gelu")
    },
}


@pytest.mark.parametrize("variant", _VARIANTS)
def test_configurations(variant):
    family, changes = _VARIANTS[variant]
    stock, ours = pair(family, **changes)
    stock.set_attn_implementation("eager")  # The others leave some settings out.
    for length in (50, 9):  # Some ropes change with the length, and must change back.
        assert_close(ours(tokens(2, length)).logits, stock(tokens(2, length)).logits)


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoe"])
def test_embeddings_in_and_hidden_states_out(family):
    stock, ours = pair(family)
    embedded = ours.get_input_embeddings()(tokens(2, 12))
    assert torch.equal(embedded, stock.get_input_embeddings()(tokens(2, 12)))
    before = embedded.clone()
    got, expected = (m(inputs_embeds=embedded, output_hidden_states=True) for m in (ours, stock))
    assert_close(got.hidden_states, expected.hidden_states)
    assert_close(got.logits, expected.logits)
    assert torch.equal(embedded, before)


@each_family
def test_loss(family):
    stock, ours = pair(family)
    inputs = padded(tokens(2, 20), [20, 11], "right")
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    assert_close(ours(**inputs, labels=labels).loss, stock(**inputs, labels=labels).loss)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize(
    "options",
    [
        {"position_ids": torch.arange(24).view(2, 12) * 3, "attention_mask": torch.ones(2, 12)},
        {"position_ids": torch.arange(5, 17).unsqueeze(0)},
        {"attention_mask": torch.ones(2, 12, dtype=torch.bool)},
        {"input_ids": tokens(12, 2).T.int()},
        {"logits_to_keep": 1},
        {"logits_to_keep": torch.tensor([7, 2])},
        {"return_dict": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_forward_options(family, options):
    stock, ours = pair(family)
    inputs = {"input_ids": tokens(2, 12)} | options
    got, expected = ours(**inputs), stock(**inputs)
    assert type(got) is type(expected)
    assert_close(got[0], expected[0])


def test_hidden_state_before_the_final_norm():
    models = pair("llama", tie_last_hidden_states=False, output_hidden_states=True)
    expected, got = (model(tokens(1, 5)).hidden_states for model in models)
    assert_close(got, expected)


def test_padding_between_tokens():
    stock, ours = pair("llama")
    mask = torch.rand(3, 50) < 0.7
    assert_close(ours(tokens(3, 50), mask).logits[mask], stock(tokens(3, 50), mask).logits[mask])


@pytest.mark.parametrize(
    ("family", "task", "left_alone"),
    [
        ("llama", "", []),
        ("gemma3_text", "", []),
        ("gemma3", "", ["vision_tower", "multi_modal_projector"]),
        ("qwen3", "ForCausalLM", []),
        ("gemma3", "ForCausalLM", ["model.vision_tower", "model.multi_modal_projector"]),
        ("qwen2", "ForSequenceClassification", ["score"]),
        ("gemma3_text", "ForSequenceClassification", ["score"]),
        (
            "gemma3",
            "ForSequenceClassification",
            ["model.vision_tower", "model.multi_modal_projector", "score"],
        ),
        ("mistral", "ForTokenClassification", ["score"]),
        ("llama", "ForQuestionAnswering", ["qa_outputs"]),
    ],
)
def test_other_heads_work_and_are_reported(family, task, left_alone, caplog):
    stock, ours = pair(family, kind=getattr(transformers, f"AutoModel{task}"))
    inputs = padded(tokens(2, 12), [12, 5 if "Sequence" in task else 12], "right")
    assert_close(ours(**inputs)[0], stock(**inputs)[0])
    assert ours.tilewright.left_alone == left_alone
    warnings = [record.message for record in caplog.records if record.name == "tilewright"]
    expected = [", ".join(left_alone)] if left_alone else []
    assert [warning.partition("left alone: ")[2] for warning in warnings] == expected


def test_a_hooked_head_is_left_alone():
    stock, ours = (tiny_models.model("llama", tie_word_embeddings=True) for _ in range(2))
    ours.lm_head.register_forward_hook(lambda module, args, logits: -logits)
    assert tilewright.accelerate(ours).tilewright.left_alone == ["lm_head"]
    assert_close(ours(tokens(1, 5)).logits, -stock(tokens(1, 5)).logits)


def test_edits_after_loading_count_as_they_do_in_stock():
    stock, ours = (tiny_models.model("qwen2") for _ in range(2))
    for model in (stock, ours):
        model.config.rms_norm_eps = 1.0
        model.config.hidden_act = "gelu"
        model.config.sliding_window = 3
        pruned = tiny_models.model("qwen2", intermediate_size=36)
        model.model.layers[0].mlp = pruned.model.layers[0].mlp
        model.model.layers[1].mlp.act_fn = transformers.activations.ACT2FN["quick_gelu"]
    assert_close(tilewright.accelerate(ours)(tokens(1, 5)).logits, stock(tokens(1, 5)).logits)


def test_edits_to_what_remains_count_after_accelerating():
    stock, ours = pair("llama")
    for model in (stock, ours):
        model.config.num_hidden_layers = 1
        model.model.norm.weight.neg_()
    assert_close(ours(tokens(1, 5)).logits, stock(tokens(1, 5)).logits)


@each_family
def test_a_used_model_can_be_accelerated_twice_copied_and_moved_nowhere(family):
    model = tiny_models.model(family).train()
    expected = model(tokens(1, 9), output_hidden_states=True).logits
    assert tilewright.accelerate(tilewright.accelerate(model)) is model
    twin = copy.deepcopy(model).to("cpu", torch.float32).eval()
    assert (twin.dtype, twin.device.type, twin.training) == (torch.float32, "cpu", False)
    with torch.enable_grad():
        assert_close(twin(tokens(1, 9)).logits, expected)
    with torch.inference_mode():
        assert_close(model(tokens(1, 9)).logits, expected)
