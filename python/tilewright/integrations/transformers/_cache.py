"""A paged KV cache that transformers' `generate` can drive.

Padding is never stored: a row's real tokens lie one after another in its own pages.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin
from transformers.modeling_outputs import BaseModelOutputWithPast

from tilewright.integrations.transformers._replay import StepReplay

CACHE_ARGUMENT = (
    "cache" if "cache" in BaseModelOutputWithPast.__annotations__ else "past_key_values"
)
"""What the installed transformers calls a model's cache."""

PAGE_SIZE = 32  # One AMX tile of values, so that decoding reads pages in place.
_SPARE_GPU_PAGES = 8  # Each time the cache moves, its decode step must be recorded again.


def page_table(rows: int, pages_per_row: int) -> Tensor:
    """Rows take turns, so that growing the cache leaves every page's number as it is."""
    return torch.arange(pages_per_row * rows, device="cpu").view(pages_per_row, rows).T


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's keys and values, in place of transformers' `DynamicLayer`."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.replay = StepReplay()
        """The first layer's holds the decode step of all."""
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.real = torch.empty(0, 0, dtype=torch.bool)
        """Which of the columns seen so far are not padding. All layers share one tensor."""
        self._adopt(torch.empty(2, 0, 0, 0, PAGE_SIZE, 0))

    def _adopt(self, pages: Tensor) -> None:
        self._pages = pages
        self.key_pages, self.value_pages = pages.flatten(1, 2)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._adopt(self._pages)  # pickle turns views into copies.

    def reserve(self, real: Tensor, pages_per_row: int, key: Tensor) -> None:
        """Make room for the tokens of `real`, which have the heads and dtype of `key`."""
        held = self.pages_per_row if self.real.shape[1] else 0
        if pages_per_row > held or not self.real.shape[1]:
            _, heads, size = key.shape
            count = max(pages_per_row + _SPARE_GPU_PAGES * key.is_cuda, held + held // 2)
            pages = key.new_empty((2, count, len(real), heads, PAGE_SIZE, size))
            if held:
                pages[:, :held] = self._pages
            self._adopt(pages)
        self.real = real
        self.is_initialized = True

    @property
    def pages_per_row(self) -> int:
        return self._pages.shape[1]

    def get_seq_length(self) -> int:
        return self.real.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens: int) -> None:
        """Drop the last -`tokens` columns. Older callers pass the length to keep instead."""
        if tokens:
            self.real = self.real[:, :tokens]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length():
            self.real = self.real[torch.as_tensor(indices, device="cpu")]
            self._adopt(self._pages[:, :, indices].contiguous())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.real)).repeat_interleave(repeats))

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "a cache that an accelerated model has filled cannot serve another model"
        )

    lazy_initialization = update


def cached_columns(cache: Any, count: int) -> Tensor | None:
    """Which columns of `cache` are real tokens, or None if it is empty. It has `count` layers."""
    if cache is None:
        return None
    if type(cache) is not DynamicCache or cache.offloading:
        raise ValueError(
            f"an accelerated model needs a plain DynamicCache, got {type(cache).__name__}; "
            "leave `cache_implementation` unset"
        )
    if cache.get_seq_length() == 0:
        return None
    if len(cache.layers) != count or not isinstance(cache.layers[0], PagedLayer):
        raise ValueError("an accelerated model cannot continue a cache that another model filled")
    return cache.layers[0].real


def paged_layers(cache: Any, count: int) -> list[PagedLayer]:
    """The layers of `cache`. An empty one is given paged layers, in place."""
    if cache is None:
        return [PagedLayer()] * count  # Each overwrites what the one before it stored.
    if cache.get_seq_length() == 0:
        cache.layers = [PagedLayer() for _ in range(count)]
        cache.layer_class_to_replicate = None
    layers: list[PagedLayer] = cache.layers
    return layers
