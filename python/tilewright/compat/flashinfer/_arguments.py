"""What FlashInfer's entry points spell alike."""

import torch
from torch import Tensor

PagedCache = Tensor | tuple[Tensor, Tensor]


def check_choice(op: str, name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{op}: `{name}` must be one of {', '.join(choices)}, got {value!r}")


def key_and_value_caches(op: str, cache: PagedCache, layout: str) -> tuple[Tensor, Tensor]:
    """Views of `[pages, kv_heads, page_size, head_size]`."""
    check_choice(op, "kv_layout", layout, "HND", "NHD")
    if not isinstance(cache, Tensor):
        keys, values = cache
    elif cache.ndim == 5 and cache.shape[1] in (1, 2):
        parts = cache.unbind(1)
        keys, values = parts[0], parts[-1]
    else:
        raise ValueError(
            f"{op}: the cache must be a pair, or have 5 dimensions with 1 or 2 in the second, "
            f"got shape {list(cache.shape)}"
        )
    if layout == "NHD" and keys.ndim == values.ndim == 4:
        return keys.transpose(1, 2), values.transpose(1, 2)
    return keys, values


def window_of(op: str, window_left: int) -> int:
    """Ours counts the query's own key."""
    if window_left < -1:
        raise ValueError(f"{op}: `window_left` must be -1 or more, got {window_left}")
    return window_left + 1


def signed(indices: Tensor) -> Tensor:
    return indices.view(torch.int32) if indices.dtype is torch.uint32 else indices


def dtype_of(op: str, name: str, dtype: torch.dtype | str) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{op}: `{name}` must be a dtype or the name of one, got {dtype!r}")
    return found
