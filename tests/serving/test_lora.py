"""Two adapters and the base model in one batch, against models with the adapters merged in."""

import copy
import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

import quantized_checkpoints
import tiny_models
from served import PROMPTS, is_fused, logprob_errors
from tilewright import ops

_OPTIONS = {"dtype": "float32", "max_logprobs": -1, "max_num_batched_tokens": 48}
_LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
_ALPHA = 6


def _pairs(model, rank, targets):
    """Adds a product to each matrix that is a target, and yields its factors under PEFT's names."""

    def merge(matrix):
        shrink = torch.randn(rank, matrix.shape[1]) * matrix.shape[1] ** -0.5
        expand = 0.2 * torch.randn(len(matrix), rank)
        matrix += _ALPHA / rank * expand @ shrink
        return shrink, expand

    for name, module in model.named_modules():
        if not name.endswith(targets):
            continue
        if name.endswith("embed_tokens"):
            yield f"{name}.lora_embedding_{{}}", merge(module.weight.data.T)
        elif not name.endswith("experts"):
            yield f"{name}.lora_{{}}.weight", merge(module.weight.data)
        elif module.is_transposed:  # PEFT joins the experts' factors along the rank.
            for stack, infix in ((module.gate_up_proj, ".base_layer"), (module.down_proj, "")):
                shrinks, expands = zip(*map(merge, stack.data.mT), strict=True)
                joined = torch.cat(shrinks), torch.stack(expands, 2).flatten(1)
                yield f"{name}{infix}.lora_{{}}.weight", joined
        else:
            stacks = (*module.gate_up_proj.data.chunk(2, 1), module.down_proj.data)
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                for expert, matrix in enumerate(stack):
                    yield f"{name}.{expert}.{part}_proj.lora_{{}}.weight", merge(matrix)


def adapter(folder, number, base, rank, targets):
    """A request for a new adapter, and the model that it should give."""
    model, tensors = copy.deepcopy(base), {}
    for name, factors in _pairs(model, rank, targets):
        for letter, factor in zip("AB", factors, strict=True):
            tensors[f"base_model.model.{name.format(letter)}"] = factor
    (folder := folder / str(number)).mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": _ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(str(number), number, str(folder)), model


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("qwen3", ("_proj", "embed_tokens", "lm_head"), {"enable_lora_embedding_modules": True}),
        ("llama", ("_proj",), {"fully_sharded_loras": True}),
        ("qwen3_moe", ("_proj", "gate", "experts"), {}),
        ("gpt_oss", ("_proj", "experts"), {}),
    ],
    ids=["embeddings", "sharded", "experts", "fused experts"],
)
def test_two_adapters_and_none(engine, checkpoint, tmp_path, monkeypatch, family, targets, options):
    base = (None, tiny_models.model(family))
    first = adapter(tmp_path, 1, base[1], 8, targets)
    second = adapter(tmp_path, 2, base[1], 3, ("q_proj", "v_proj"))
    requests, references = map(list, zip(first, second, base, second, first, strict=True))
    assert len(requests) == len(PROMPTS)

    batches = set()

    def spy(op, *arguments, **named):
        batches.add(frozenset(named.get("ids", arguments[-1]).flatten().tolist()))
        op(*arguments, **named)

    for name in ("add_lora", "grouped_linear"):
        monkeypatch.setattr(ops, name, partial(spy, getattr(ops, name)))

    with engine(checkpoint(family), **_OPTIONS | _LORA | options) as llm:
        assert is_fused(llm)
        for _ in ("fused", "through vLLM's modules"):
            batches.clear()
            assert logprob_errors(llm, references, adapters=requests)[0].abs().max() < 2e-4
            assert {-1, 0, 1} in batches
            assert logprob_errors(llm, base[1])[0].abs().max() < 2e-4
            llm.apply_model(lambda model: vars(model).pop("forward", None))
            llm.reset_prefix_cache()
    for _, merged in (first, second):
        ids = tiny_models.tokens(1, 9)
        assert (merged(ids).logits - base[1](ids).logits).abs().max() > 0.1


def test_bf16_adapters_on_a_quantised_f16_model(engine, tmp_path):
    base = quantized_checkpoints.save(tmp_path, "qwen3_moe", quantized_checkpoints.awq(32))
    request, merged = adapter(tmp_path, 1, base, 8, ("_proj", "experts"))
    options = _OPTIONS | _LORA | {"dtype": "float16", "lora_dtype": "bfloat16"}
    with engine(tmp_path, **options) as llm:
        errors, _ = logprob_errors(
            llm, [merged, base] * 3, adapters=[request, None] * 2 + [request]
        )
    assert errors.square().mean().sqrt() < 0.04
