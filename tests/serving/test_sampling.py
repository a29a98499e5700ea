"""Sampling parameters, through the engine."""

import math

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

import tiny_models

PROMPT = tiny_models.tokens(9).tolist()


@pytest.fixture(scope="module")
def llm(engine, checkpoint):
    options = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1, "max_num_seqs": 64}
    with engine(checkpoint("llama"), dtype="float32", **options) as started:
        yield started


@pytest.fixture(scope="module")
def next_logits():
    model = tiny_models.model("llama").requires_grad_(False)
    return lambda *generated: model(torch.tensor([[*PROMPT, *generated]])).logits[0, -1].double()


def answers(llm, *settings):
    parameters = [SamplingParams(**each) for each in settings]
    results = llm.generate([PROMPT] * len(settings), parameters, use_tqdm=False)
    return [result.outputs[0] for result in results]


def filtered(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    probabilities, order = (logits / temperature).softmax(0).sort(descending=True)
    probabilities[probabilities < min_p * probabilities[0]] = 0
    probabilities[top_k or len(logits) :] = 0
    probabilities[probabilities.cumsum(0) - probabilities >= top_p * probabilities.sum()] = 0
    return torch.zeros_like(logits).scatter(0, order, probabilities / probabilities.sum())


@pytest.mark.parametrize(
    "filters",
    [{"temperature": 0.6, "top_k": 6}, {"temperature": 0.5, "top_p": 0.6}, {"min_p": 0.3}],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(llm, next_logits, filters):
    expected, count = filtered(next_logits(), **filters), 600
    (shown,) = answers(llm, filters | {"max_tokens": 1, "logprobs": -1})
    reported = [math.exp(shown.logprobs[0][token].logprob) for token in range(len(expected))]
    torch.testing.assert_close(torch.tensor(reported).double(), expected, atol=1e-5, rtol=0)

    drawn = answers(llm, *(filters | {"max_tokens": 1, "seed": seed} for seed in range(count)))
    shares = torch.tensor([each.token_ids[0] for each in drawn]).bincount(minlength=260) / count
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_seed_gives_the_same_text_in_any_company(llm):
    seeded = {"seed": 7, "temperature": 1.3, "top_p": 0.95, "max_tokens": 40, "ignore_eos": True}
    (alone,) = answers(llm, seeded)
    others = [{"repetition_penalty": 1.5}, {"temperature": 0}, seeded | {"seed": 8}]
    *_, reseeded, among = answers(llm, *others, seeded)
    assert among.token_ids == alone.token_ids != reseeded.token_ids


def test_penalties_and_biases_steer_greedy_decoding(llm, next_logits):
    biases = {20: 2.5, int(next_logits().argmax()): -9.0}
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": -0.6, "presence_penalty": 0.9}
    settings = {"temperature": 0, "max_tokens": 25, "ignore_eos": True, "logit_bias": biases}
    (answer,) = answers(llm, settings | penalties)
    tokens = []
    for _ in range(25):
        logits = next_logits(*tokens)
        logits[list(biases)] += torch.tensor(list(biases.values()))
        seen = list({*PROMPT, *tokens})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.4, logits[seen] * 1.4)
        counts = torch.tensor(tokens, dtype=torch.int64).bincount(minlength=len(logits))
        tokens.append(int((logits + 0.6 * counts - 0.9 * (counts > 0)).argmax()))
    assert list(answer.token_ids) == tokens


def test_allowed_tokens_minimum_lengths_and_grammars(llm):
    eager_to_stop = {"logit_bias": {tiny_models.EOS: 99.0}, "seed": 0}
    choice = StructuredOutputsParams(choice=["yes", "no"])
    allowed, short, long, chosen = answers(
        llm,
        {"allowed_token_ids": [11, 12, 200], "max_tokens": 40, "temperature": 2, "seed": 0},
        eager_to_stop,
        eager_to_stop | {"min_tokens": 5},
        {"structured_outputs": choice, "min_tokens": 8, "seed": 0},
    )
    assert set(allowed.token_ids) == {11, 12, 200}
    assert (len(short.token_ids), len(long.token_ids)) == (1, 6)
    assert chosen.text in ("yes", "no")
