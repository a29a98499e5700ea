"""What vLLM's rotary ops have in common."""

import math

from torch import Tensor


def shaped_like_tokens(positions: Tensor, query: Tensor, head_size: int) -> Tensor:
    """vLLM only counts tokens, so it pairs flat positions with a batched query, and the reverse."""
    if positions.ndim == query.ndim - 1:
        return positions
    tokens = query.shape[:-1]
    split_heads = tokens[:-1] == positions.shape and query.shape[-1:] == (head_size,)
    if split_heads or math.prod(tokens) != positions.numel():
        return positions
    return positions.reshape(tokens)
