"""Latent attention: DeepSeek-V3 against transformers, and the ops of vLLM's own back ends."""

import pytest
import torch
from vllm import _cpu_ops as cpu_ops

import tiny_models
from harness import assert_rounded, assert_same_bits
from served import logprob_errors


def test_deepseek_v3_whole_in_chunks_and_with_cached_prefixes(engine, checkpoint):
    reference = tiny_models.model("deepseek_v3")
    options = {"dtype": "float32", "max_logprobs": -1, "max_num_batched_tokens": 256}
    with engine(checkpoint("deepseek_v3"), **options) as llm:
        assert logprob_errors(llm, reference, prompt_logprobs=1)[0].abs().max() < 2e-4

        scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
        scheduler.max_num_scheduled_tokens, schedule = 24, scheduler.schedule
        scheduler.schedule = lambda *given: steps.append(schedule(*given)) or steps[-1]
        assert logprob_errors(llm, reference, prompt_logprobs=1)[0].abs().max() < 2e-4
        assert max(step.total_num_scheduled_tokens for step in steps) == 24

        errors, cached = logprob_errors(llm, reference)
        assert errors.abs().max() < 2e-4
        assert cached >= 64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_bmm(dtype):
    x, weight = torch.randn(5, 3, 64).bfloat16().transpose(0, 1), torch.randn(3, 32, 64).to(dtype)
    scale = None if dtype is torch.bfloat16 else torch.tensor(0.25)
    for is_packed in (False, True):
        out = torch.empty(5, 3, 32).bfloat16().transpose(0, 1)
        given = torch.ops._C.convert_weight_packed(weight) if is_packed else weight
        cpu_ops.bmm_cpu(out, x, given, is_packed, scale)
        assert_rounded(out, x.double() @ weight.double().mT * (scale or 1), slack=1e-4)


def test_writing_decoding_and_extending():
    rows, cache, slots = (
        torch.randn(2, 40, 48),
        torch.full((6, 16, 48), torch.nan),
        torch.randperm(96)[:80],
    )
    cpu_ops.amx_mla_concat_and_cache(*rows.flatten(0, 1).split([32, 16], 1), cache, slots)
    assert_same_bits(cache.view(96, 48)[slots], rows.flatten(0, 1))

    buffers = cache.view(96, 1, 48), cache.view(96, 1, 48)[..., :32]
    table, lengths = (slots.view(2, 40), torch.tensor([1, 0])), torch.tensor([40, 9])
    query, out, rest = (
        torch.randn(5, 3, 48),
        torch.empty(5, 3, 32),
        (0.2, 0.0, False, 0, None, None),
    )

    def exact(token, request, count):
        keys = rows[request, :count].double()
        return (0.2 * query[token].double() @ keys.T).softmax(-1) @ keys[:, :32]

    cpu_ops.cpu_mla_decode(
        query[:2], *buffers, out[:2], None, None, None, torch.empty(0), *table, lengths, *rest
    )
    assert_rounded(out[:2], torch.stack([exact(0, 1, 40), exact(1, 0, 9)]), slack=1e-5)

    counts = torch.tensor([2, 3]), torch.tensor([0, 2]), 3
    cpu_ops.cpu_mla_extend(query, None, None, out, *buffers, *table, lengths, *counts, *rest, None)
    visible = [(1, 39), (1, 40), (0, 7), (0, 8), (0, 9)]
    assert_rounded(
        out, torch.stack([exact(i, *each) for i, each in enumerate(visible)]), slack=1e-5
    )
    with pytest.raises(NotImplementedError, match="`tree_mask`"):
        cpu_ops.cpu_mla_extend(
            query, None, None, out, *buffers, *table, lengths, *counts, *rest, out
        )
