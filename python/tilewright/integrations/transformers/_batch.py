"""Turns transformers' padded rectangle of tokens into the ragged batch that the kernels take."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.transformers._cache import PAGE_SIZE, page_table


class Batch:
    """Where one forward pass's tokens are, in its input and in the cache."""

    def __init__(self, shape: tuple[int, int], mask: object, earlier: Tensor | None) -> None:
        """`earlier` says which cached columns are real tokens, and `mask` which of all are."""
        self.shape = rows, columns = shape
        self.real = _real_columns(shape, mask, earlier)
        past = self.real.shape[1] - columns
        new = self.real[:, past:]
        self._chosen = None if new.all() else new.flatten().nonzero().squeeze(1)

        self.key_counts = self.real.sum(1)
        self.query_starts = torch.nn.functional.pad(new.sum(1).cumsum(0), (1, 0))
        self.pages_per_row = -(-int(self.key_counts.max()) // PAGE_SIZE)
        self.page_table = page_table(rows, self.pages_per_row)
        offsets = self.unpad(self.real.cumsum(1)[:, past:] - 1)
        self.slots = torch.empty_like(offsets)
        ops.map_slots(self.slots, offsets, self.page_table, self.query_starts, PAGE_SIZE)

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
        earlier = torch.empty(rows, 0, dtype=torch.bool)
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
    real = mask != 0
    if not torch.equal(real[:, :past], earlier):
        raise ValueError(
            "`attention_mask` must not change for tokens that are already in the cache"
        )
    return real
