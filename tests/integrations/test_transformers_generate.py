"""`generate`, caches and pipelines on an accelerated model, against stock transformers."""

import copy
import pickle

import pytest
import torch
import transformers

import tilewright
import tiny_models
from tilewright.integrations.transformers._cache import CACHE_ARGUMENT
from tiny_models import FAMILIES, padded, pair, tokens

each_family = pytest.mark.parametrize("family", FAMILIES)


def generate(model, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**defaults | options)


def assert_same(got, expected):
    # Logits too: a tiny model often repeats one token, whatever its cache holds.
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, atol=2e-4, rtol=0)


@each_family
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 45},  # The cache grows twice.
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 20, "num_return_sequences": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 8},
    ],
    ids=["greedy", "beams", "sampling", "no cache", "chunked prefill"],
)
def test_left_padded_batch(family, options):
    stock, ours = pair(family)
    inputs = padded(tokens(3, 27), [27, 10, 1], "left") | options
    assert_same(generate(ours, **inputs), generate(stock, **inputs))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_from_embeddings(family):
    stock, ours = pair(family)
    embedded = stock.get_input_embeddings()(tokens(2, 9)).detach()
    assert_same(generate(ours, inputs_embeds=embedded), generate(stock, inputs_embeds=embedded))


@each_family
@pytest.mark.parametrize("draft", ["lookup", "stock", "accelerated"])
def test_rejected_drafts_leave_no_trace(family, draft):
    stock, ours = pair(family)
    ids = tokens(1, 9).repeat(1, 3)
    if draft == "lookup":
        options = {"prompt_lookup_num_tokens": 4}
    else:
        assistant = tiny_models.model("llama", seed=1)
        assistant.generation_config.assistant_confidence_threshold = 0
        assistant.generation_config.num_assistant_tokens = 4
        if draft == "accelerated":
            tilewright.accelerate(assistant)
        options = {"assistant_model": assistant}
    assert_same(generate(ours, input_ids=ids, **options), generate(stock, input_ids=ids))


@each_family
@pytest.mark.parametrize(
    "keep",
    [lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))],
    ids=["itself", "copied", "pickled"],
)
def test_continuing_from_a_returned_cache(family, keep):
    stock, ours = pair(family)
    inputs = padded(tokens(2, 9), [9, 4], "left")
    first = generate(ours, **inputs)
    ids = torch.cat([first.sequences, tokens(2, 5, seed=1)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - 9), value=1)
    inputs = {"input_ids": ids, "attention_mask": mask}
    cache = {CACHE_ARGUMENT: keep(first[CACHE_ARGUMENT])}
    assert_same(generate(ours, **inputs, **cache), generate(stock, **inputs))


@torch.no_grad()
def test_a_cache_driven_by_hand():
    stock, ours = pair("llama")
    ids, cache = tokens(2, 40), transformers.DynamicCache(config=ours.config)

    def feed(rows, start, end):
        logits = ours(rows[:, start:end], **{CACHE_ARGUMENT: cache}).logits
        torch.testing.assert_close(logits, stock(rows).logits[:, start:end], atol=2e-4, rtol=0)
        assert cache.get_seq_length() == end

    feed(ids, 0, 35)
    cache.crop(-6)
    cache.batch_repeat_interleave(2)
    feed(ids[[0, 0, 1, 1]], 29, 30)
    cache.batch_select_indices(torch.tensor([3, 0]))
    feed(ids[[1, 0]], 30, 40)
    cache.reset()
    feed(ids[:1], 0, 3)


def test_drafting_with_its_own_first_layer():
    stock, ours = pair("gemma3_text")
    drafted = generate(ours, input_ids=tokens(1, 9), assistant_early_exit=1)
    assert_same(drafted, generate(stock, input_ids=tokens(1, 9)))


def test_the_cache_setting_in_gemmas_checkpoints():
    stock, ours = pair("gemma3")
    ours.generation_config.cache_implementation = "hybrid"
    assert_same(generate(ours, input_ids=tokens(1, 9)), generate(stock, input_ids=tokens(1, 9)))


@pytest.mark.parametrize(
    ("task", "kind", "options"),
    [
        ("text-generation", "ForCausalLM", {"max_new_tokens": 8, "do_sample": False}),
        ("text-classification", "ForSequenceClassification", {}),
    ],
)
def test_pipeline(task, kind, options):
    def run(model):
        pipeline = transformers.pipeline(task, model, tokenizer=tiny_models.tokenizer(), device=-1)
        return pipeline(["Grüße aus Köln", "Hi"], batch_size=2, **options)

    expected, got = map(run, pair("qwen3", kind=getattr(transformers, f"AutoModel{kind}")))
    assert got == [each if options else pytest.approx(each, abs=1e-4) for each in expected]
