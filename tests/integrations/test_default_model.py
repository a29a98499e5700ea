"""The default model, with its real weights."""

import torch
import transformers

import tilewright
from tilewright.cli import DEFAULT_MODEL

_PROMPTS = [
    "Hello",
    "The capital of France is",
    "A matrix is a rectangle of numbers.",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "17 + 25 = 42, 8 * 12 = 96, 144 / 12 =",
    "Der schnelle braune Fuchs springt über den faulen Hund.",
    "東京は日本の首都です。",
    '{"name": "Ada", "born": 1815, "fields": ["mathematics",',
    "SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY",
    "Water expands when it freezes, so ice floats and lakes freeze from the top down. " * 6,
]


@torch.no_grad()
def test_real_text_and_logits_as_good_as_stocks():
    def load(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)

    def logits(model):
        return [model(**tokenizer(prompt, return_tensors="pt")).logits for prompt in _PROMPTS]

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    exact, model = logits(load(torch.float32)), load(torch.bfloat16)
    stock = logits(model)
    ours = logits(tilewright.accelerate(model))
    for prompt, own, theirs, truth in zip(_PROMPTS, ours, stock, exact, strict=True):
        assert (own - truth).norm() <= 1.25 * (theirs - truth).norm(), prompt

    turn = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).startswith("The capital of France is Paris")
