"""`LLM.generate` on tiny checkpoints, against transformers in f32."""

import pytest
import torch

import tiny_models
from served import is_fused, logprob_errors
from tiny_models import YARN

FUSED = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "mixtral", "qwen3_moe", "gpt_oss"]


@pytest.fixture
def tiny_engine(engine, checkpoint):
    def start(family, changes=None, **options):
        defaults = {"dtype": "float32", "max_logprobs": -1, "max_num_batched_tokens": 24}
        return engine(checkpoint(family, **changes or {}), **defaults | options)

    return start


@pytest.mark.parametrize("family", FUSED)
def test_fused_and_unfused_with_chunks_windows_and_cached_prefixes(tiny_engine, family):
    reference = tiny_models.model(family)
    with tiny_engine(family) as llm:
        assert is_fused(llm)
        assert logprob_errors(llm, reference, prompt_logprobs=1)[0].abs().max() < 2e-4
        errors, cached = logprob_errors(llm, reference)
        assert errors.abs().max() < 2e-4
        assert cached >= 64

        llm.apply_model(lambda model: vars(model).pop("forward"))
        llm.reset_prefix_cache()
        assert logprob_errors(llm, reference)[0].abs().max() < 2e-4


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", {"rope_parameters": YARN, "head_dim": 24}, True),
        ("qwen3", {"rope_parameters": YARN}, True),
        ("gpt2", {}, False),
        ("phi3", {}, False),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}, True),
        ("qwen2_moe", {}, False),
        ("granitemoe", {}, False),
    ],
    ids=[
        "biases",
        "odd heads",
        "yarn",
        "gpt2",
        "phi3",
        "dense then experts",
        "shared expert",
        "granite",
    ],
)
def test_variants(tiny_engine, family, changes, fused):
    with tiny_engine(family, changes) as llm:
        assert is_fused(llm) == fused
        errors, _ = logprob_errors(llm, tiny_models.model(family, **changes))
        assert errors.abs().max() < 2e-4


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}, 1e-3, 0.04),
        ({"dtype": "float16"}, 1e-4, 0.005),
        ({"kv_cache_dtype": "fp8"}, 0.02, 0.25),
        ({"dtype": "bfloat16", "kv_cache_dtype": "fp8_e5m2"}, 0.04, 0.5),
    ],
    ids=str,
)
def test_narrow_types_cost_what_their_rounding_should(tiny_engine, options, low, high):
    with tiny_engine("llama", **options) as llm:
        errors, _ = logprob_errors(llm, tiny_models.model("llama"))
    assert low < errors.square().mean().sqrt() < high


def test_reloaded_weights_are_used(tiny_engine, checkpoint):
    with tiny_engine("qwen3_moe", enable_prefix_caching=False) as llm:
        other = {"weights_path": str(checkpoint("qwen3_moe", seed=1))}
        llm.collective_rpc("reload_weights", kwargs=other)
        assert is_fused(llm)
        assert logprob_errors(llm, tiny_models.model("qwen3_moe", seed=1))[0].abs().max() < 2e-4


def test_a_missing_op_fails_at_load_by_name(tiny_engine, monkeypatch):
    def absent(*_, **__):
        torch.ops._C.unheard_of()

    monkeypatch.setattr("vllm._cpu_ops.cpu_attention_with_kv_cache", absent)
    message = r"needs the op \w*_C\.\w+, which Tilewright does not have"
    with pytest.raises(NotImplementedError, match=message), tiny_engine("gpt2"):
        pass
