"""Draws tokens from an accelerated model, for `tilewright generate`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from tilewright import ops
from tilewright.integrations.transformers._cache import CACHE_ARGUMENT


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0


def encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    """The prompt's tokens: as a user's turn if `chat` and the model has a chat template."""
    if chat and tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        try:
            encoded = tokenizer.apply_chat_template(turn, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template failed (--no-chat skips it): {error}") from error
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
        return torch.tensor([value], device=model.device)

    filters: dict[str, Any] = {
        name: one(getattr(sampling, name)) for name in ("temperature", "top_k", "top_p", "min_p")
    }
    seed, repetition = one(sampling.seed), one(sampling.repetition_penalty)
    end = min(len(prompt) + limit, context)
    tokens = torch.tensor([prompt + [0] * (end - len(prompt))], device=model.device)
    positions = torch.arange(end, device=model.device).unsqueeze(1)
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
