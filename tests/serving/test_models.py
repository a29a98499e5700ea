"""`LLM.generate` on tiny checkpoints, against transformers in f32."""

import pytest
import torch
from vllm import SamplingParams

import tiny_models

FUSED = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"]
# The last two share a page with the first, and a step of 24 tokens cuts most of them.
_LONG = tiny_models.tokens(100).tolist()
PROMPTS = [_LONG[:70], [9], _LONG[70:93], _LONG[:45], _LONG[:33] + _LONG[80:]]


def logprob_errors(llm, reference, prompt_logprobs=None):
    """Of every token's logprob at each generated position, and of the prompt's own if asked."""
    settings = SamplingParams(
        seed=1, max_tokens=12, ignore_eos=True, logprobs=-1, prompt_logprobs=prompt_logprobs
    )
    errors, cached = [], 0
    for result in llm.generate(PROMPTS, settings, use_tqdm=False):
        prompt, (answer,) = result.prompt_token_ids, result.outputs
        with torch.no_grad():
            logits = reference(torch.tensor([[*prompt, *answer.token_ids]])).logits[0]
        reported = [*(result.prompt_logprobs or [None] * len(prompt))[1:], *answer.logprobs]
        for exact, step in zip(logits.log_softmax(-1).tolist(), reported, strict=False):
            errors += [each.logprob - exact[token] for token, each in (step or {}).items()]
        cached += result.num_cached_tokens
    return torch.tensor(errors), cached


def is_fused(llm):
    return llm.apply_model(lambda model: "forward" in vars(model)) == [True]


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


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", {"rope_parameters": _YARN, "head_dim": 24}, True),
        ("qwen3", {"rope_parameters": _YARN}, True),
        ("gpt2", {}, False),
        ("phi3", {}, False),
    ],
    ids=["biases", "odd heads", "yarn", "gpt2", "phi3"],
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
    with tiny_engine("qwen3", enable_prefix_caching=False) as llm:
        other = {"weights_path": str(checkpoint("qwen3", seed=1))}
        llm.collective_rpc("reload_weights", kwargs=other)
        assert is_fused(llm)
        assert logprob_errors(llm, tiny_models.model("qwen3", seed=1))[0].abs().max() < 2e-4


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("mixtral", {"intermediate_size": 128, "hidden_size": 64}, {}),
        ("llama", {}, {"quantization": "fp8", "dtype": "bfloat16"}),
    ],
    ids=["experts", "quantised"],
)
def test_a_missing_op_fails_at_load_by_name(tiny_engine, family, changes, options):
    message = r"needs the op \w*_C\.\w+, which Tilewright does not have"
    with pytest.raises(NotImplementedError, match=message), tiny_engine(family, changes, **options):
        pass
