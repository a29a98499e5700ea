"""Compares a vLLM engine with a transformers model."""

from itertools import repeat

import torch
from vllm import SamplingParams

import tiny_models

# The last two share a page with the first, and a step of 24 tokens cuts most of them.
_LONG = tiny_models.tokens(100).tolist()
PROMPTS = [_LONG[:70], [9], _LONG[70:93], _LONG[:45], _LONG[:33] + _LONG[80:]]


def logprob_errors(llm, reference, prompt_logprobs=None, adapters=None):
    """Of every token's logprob at each generated position, and of the prompt's own if asked.

    With `adapters`, each prompt has its own, and `reference` is a list with a model for each.
    """
    settings = SamplingParams(
        seed=1,
        detokenize=False,
        max_tokens=12,
        ignore_eos=True,
        logprobs=-1,
        prompt_logprobs=prompt_logprobs,
    )
    errors, cached = [], 0
    results = llm.generate(PROMPTS, settings, use_tqdm=False, lora_request=adapters)
    for result, model in zip(results, reference if adapters else repeat(reference), strict=False):
        prompt, (answer,) = result.prompt_token_ids, result.outputs
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0]
        reported = [*(result.prompt_logprobs or [None] * len(prompt))[1:], *answer.logprobs]
        for exact, step in zip(logits.log_softmax(-1).tolist(), reported, strict=False):
            errors += [each.logprob - exact[token] for token, each in (step or {}).items()]
        cached += result.num_cached_tokens
    return torch.tensor(errors), cached


def is_fused(llm):
    return llm.apply_model(lambda model: "forward" in vars(model)) == [True]
