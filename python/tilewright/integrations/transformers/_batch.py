"""Turns transformers' padded rectangle of tokens into the ragged batch that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.transformers._cache import PAGE_SIZE, page_table


class Placement(NamedTuple):
    """Where tokens are in the cache, as the attention ops take it."""

    page_table: Tensor
    query_starts: Tensor
    key_counts: Tensor
    slots: Tensor


class Batch:
    """Where one forward pass's tokens are. It is worked out on the CPU, whatever the `device`."""

    def __init__(
        self, shape: tuple[int, int], mask: object, earlier: Tensor | None, device: torch.device
    ) -> None:
        """`earlier` says which cached columns are real tokens, and `mask` which of all are."""
        self.shape, self._device = shape, device
        self.real = _real_columns(shape, mask, earlier)
        self._new = new = self.real[:, -shape[1] :]
        self._chosen = None if new.all() else new.flatten().nonzero().squeeze(1).to(device)
        self._key_counts = self.real.sum(1)
        self.pages_per_row = -(-int(self._key_counts.max()) // PAGE_SIZE)

    def place(self, pages_per_row: int) -> Placement:
        """In a cache that has room for `pages_per_row`."""
        table = page_table(self.shape[0], pages_per_row)
        starts = torch.nn.functional.pad(self._new.sum(1).cumsum(0), (1, 0))
        offsets = (self.real.cumsum(1)[:, -self.shape[1] :] - 1)[self._new]
        slots = torch.empty_like(offsets)
        ops.map_slots(slots, offsets, table, starts, PAGE_SIZE)
        parts = (table, starts, self._key_counts, slots)
        return Placement(*(each.to(self._device, non_blocking=True) for each in parts))

    def unpad(self, padded: Tensor) -> Tensor:
        """`[rows, columns, ...]` to `[tokens, ...]`. It may return a view."""
        flat = padded.flatten(0, 1)
        return flat if self._chosen is None else flat[self._chosen]

    def pad(self, tokens: Tensor) -> Tensor:
        """`[tokens, n]` to `[rows, columns, n]`, with zeros for padding. It may return a view."""
        if self._chosen is not None:
            zeros = tokens.new_zeros((self.shape[0] * self.shape[1], tokens.shape[1]))
            tokens = zeros.index_copy_(0, self._chosen, tokens)
        return tokens.view(*self.shape, tokens.shape[1])

    def check_window(self, window: int) -> None:
        """transformers counts padding towards a window. That matters only between real tokens."""
        if 0 < window < self.real.shape[1]:
            runs = (self.real[:, 1:] > self.real[:, :-1]).sum(1) + self.real[:, 0]
            if runs.max() > 1:
                raise ValueError(
                    "a sliding window does not allow padding between tokens; pad on the left"
                )


def _real_columns(shape: tuple[int, int], mask: object, earlier: Tensor | None) -> Tensor:
    rows, columns = shape
    if earlier is None:
        earlier = torch.empty(rows, 0, dtype=torch.bool, device="cpu")
    if len(earlier) != rows:
        raise ValueError(f"the cache holds {len(earlier)} sequences, but the input has {rows}")
    if mask is None:
        return torch.nn.functional.pad(earlier, (0, columns), value=True)
    past = earlier.shape[1]
    if not isinstance(mask, Tensor) or mask.shape != (rows, past + columns):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"`attention_mask` must be a [{rows}, {past + columns}] padding mask, got {got}"
        )
    real = mask.cpu() != 0
    if not torch.equal(real[:, :past], earlier):
        raise ValueError(
            "`attention_mask` must not change for tokens that are already in the cache"
        )
    return real
