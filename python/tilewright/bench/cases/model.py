"""Models under `accelerate`, against the same models in stock transformers."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

import torch
from torch import Tensor

from tilewright import accelerate, ops
from tilewright.bench.case import Builders, Call, Case, Setup
from tilewright.cli import DEFAULT_MODEL
from tilewright.integrations.matrices import Weights, quantize_weight

_TEXT = (
    "A matrix is a rectangle of numbers. To multiply two of them, take each row of the first with "
    "each column of the second, multiply the entries in turn, and add the products up. "
)
_ERROR_LIMIT = 1.25
# Of the logits' norm. Rounding stays well below it, and a wrong kernel gives about √2.
_QUANTIZED_ERROR_LIMIT = 0.8

_Run = Callable[[Any, Tensor], object]


def _model(setup: Setup, prompt_length: int, run: _Run, weights: Weights | None) -> Case:
    import transformers

    transformers.logging.disable_progress_bar()

    def load(dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompt = tokenizer(_TEXT * 20, return_tensors="pt").input_ids[:, :prompt_length]
    stock, ours = load(setup.dtype), accelerate(load(setup.dtype), weights)

    def check() -> str:
        exact = load(torch.float32)(prompt).logits
        own, theirs = (
            (model(prompt).logits - exact).square().mean() ** 0.5 for model in (ours, stock)
        )
        limit = _QUANTIZED_ERROR_LIMIT * exact.std() if weights else _ERROR_LIMIT * theirs + 1e-3
        if not own <= limit:
            raise RuntimeError(f"our logits err by {own:.3g}, and stock's by only {theirs:.3g}")
        return f"RMS logit error {own:.3f}, stock {theirs:.3f}"

    ways: dict[str, Call] = {"accelerate": partial(run, ours, prompt)}
    if weights:
        ways["unquantised"] = partial(run, accelerate(load(setup.dtype)), prompt)
    return Case(ways, {"transformers": partial(run, stock, prompt)}, check)


def _round_weights(model: Any, weights: Weights) -> None:
    """Gives a stock model the values that `accelerate` would quantise its weights to."""

    def rounded(matrix: Tensor, kind: Weights) -> None:
        own = quantize_weight(matrix, kind)
        ops.dequantize_weight(matrix, **own._asdict())

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            rounded(module.weight.data, "int8" if module is model.lm_head else weights)
        elif name.endswith(".experts"):
            for matrix in (*module.gate_up_proj.data, *module.down_proj.data):
                rounded(matrix, weights)


_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}


def _qwen3_30b(layers: int) -> dict[str, Any]:
    """The vocabulary is cut like the 48 layers, so that the output layer keeps its share."""
    return {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "vocab_size": 151936 * layers // 48,
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }


def _random(
    shape: dict[str, Any], setup: Setup, prompt_length: int, run: _Run, weights: Weights | None
) -> Case:
    import transformers

    config = transformers.AutoConfig.for_model(
        **shape, max_position_embeddings=8192, pad_token_id=0
    )
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=setup.dtype).eval()
    ours = accelerate(copy.deepcopy(stock), weights)
    if weights:  # So many random layers amplify the rounding of weights past any useful bound.
        _round_weights(stock, weights)
    prompt = torch.randint(config.vocab_size, (1, prompt_length))

    def check() -> None:
        got, expected = (_prefill(model, prompt).logits.float() for model in (ours, stock))
        if not (got - expected).norm() < 0.2 * expected.norm():
            raise RuntimeError("our logits are far from stock's")

    ways: dict[str, Call] = {"accelerate": partial(run, ours, prompt)}
    if weights:
        ways["unquantised"] = partial(run, accelerate(copy.deepcopy(stock)), prompt)
    return Case(ways, {"transformers": partial(run, stock, prompt)}, check, replayed=False)


def _decode(model: Any, prompt: Tensor) -> object:
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, min_new_tokens=64, max_new_tokens=64)


def _prefill(model: Any, prompt: Tensor) -> Any:
    return model(prompt, logits_to_keep=1)


def cases(setup: Setup) -> Builders:
    if find_spec("transformers") is None:
        raise ValueError("the model family needs transformers: install Tilewright's [bench] extra")
    if setup.on_gpu:
        dense, layers, prompt_length = partial(_random, _LLAMA_8B), 12, 4096
    else:
        dense, layers, prompt_length = partial(_model), 2, 512
    models = {
        "Llama-3-8B shape," if setup.on_gpu else "SmolLM2-135M": dense,
        f"Qwen3-30B-A3B shape, {layers} layers,": partial(_random, _qwen3_30b(layers)),
    }
    runs = {
        "generate 64 tokens": (8, _decode),
        f"prefill {prompt_length}": (prompt_length, _prefill),
    }
    jobs = {
        f"{name} {task}": partial(model, setup, *run)
        for name, model in models.items()
        for task, run in runs.items()
    }
    return {
        f"{name}, {weights} weights" if weights else name: partial(job, weights)
        for name, job in jobs.items()
        for weights in (None, *get_args(Weights))
    }
