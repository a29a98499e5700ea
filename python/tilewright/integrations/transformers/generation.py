"""Loads a model and draws tokens from it, for `tilewright generate`."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tilewright import ops
from tilewright.integrations.transformers import check_config, convert
from tilewright.integrations.transformers._cache import CACHE_ARGUMENT


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0


def load(name: str, dtype: str = "auto") -> tuple[Any, Any]:
    """The accelerated model and its tokenizer, from a hub name or a folder."""
    path = Path(name).expanduser()
    if path.is_dir():
        name = str(path)
        if not (path / "config.json").is_file():
            raise ValueError(f"cannot load {name}: the folder has no config.json")
    elif name.startswith(("/", ".", "~")) or path.exists():
        raise ValueError(f"cannot load {name}: there is no such folder")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    check_config(_from_pretrained(transformers.AutoConfig, name))  # Before the large download.
    tokenizer = _from_pretrained(transformers.AutoTokenizer, name)
    model, loaded = _from_pretrained(
        transformers.AutoModelForCausalLM, name, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(loaded["missing_keys"]):  # transformers would make them random.
        raise ValueError(f"cannot load {name}: it lacks {len(missing)} weights, first {missing[0]}")
    convert(model)
    return model, tokenizer


def _from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each have their own.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name}: {cause}") from error


def encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    """The prompt's tokens: as a user's turn if `chat` and the model has a chat template."""
    if chat and tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    return list(encoded["input_ids"])


@torch.inference_mode()
def stream(model: Any, prompt: list[int], limit: int, sampling: Sampling) -> Iterator[int]:
    """Yields up to `limit` tokens. An end-of-text token, or a full context, makes one the last."""
    context = model.config.get_text_config().max_position_embeddings
    if not 0 < len(prompt) < context:
        raise ValueError(f"the prompt must be 1 to {context - 1} tokens long, got {len(prompt)}")
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]

    def one(value: float) -> Tensor:
        return torch.tensor([value])

    filters = {
        name: one(getattr(sampling, name)) for name in ("temperature", "top_k", "top_p", "min_p")
    }
    seed, repetition = one(sampling.seed), one(sampling.repetition_penalty)
    end = min(len(prompt) + limit, context)
    tokens = torch.tensor([prompt + [0] * (end - len(prompt))])
    positions = torch.arange(end).unsqueeze(1)
    cache = {CACHE_ARGUMENT: transformers.DynamicCache()}
    start = 0
    for position in range(len(prompt), end):
        fed = tokens[:, start:position]
        logits = model(fed, **cache, use_cache=True, logits_to_keep=1).logits[:, 0]
        if sampling.repetition_penalty != 1:
            ops.apply_penalties(logits, tokens[:, :position], repetition=repetition)
        ops.sample(tokens[:, position], logits, seed, positions[position], **filters)
        start = position
        token = int(tokens[0, position])
        yield token
        if token in stops:
            return
