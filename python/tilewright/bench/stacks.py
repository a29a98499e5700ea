"""Random stacks of experts, and the routes to them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.weights import Arguments, Storage, random_weight, weight_bytes

DISTINCT = 3
"""Expert i is a copy of expert i mod this, which is quicker to make than one of its own."""

_DRAWS = 16


def stack_of(matrices: Tensor, experts: int) -> Tensor:
    """`experts` matrices that repeat the given ones."""
    chosen = torch.arange(experts) % len(matrices)
    return matrices.view(torch.uint8)[chosen].view(matrices.dtype)


@dataclass(frozen=True)
class Stack:
    storage: Storage
    experts: int
    channels: int
    depth: int
    dtype: torch.dtype

    @functools.cached_property
    def _matrices(self) -> list[Arguments]:
        return [
            random_weight(self.storage, self.channels, self.depth, self.dtype)
            for _ in range(DISTINCT)
        ]

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {
            name: stack_of(torch.stack([each[name] for each in self._matrices]), self.experts)
            for name, value in self._matrices[0].items()
            if isinstance(value, Tensor)
        }

    @property
    def options(self) -> Arguments:
        return {key: each for key, each in self._matrices[0].items() if key not in self.tensors}

    @property
    def expert_bytes(self) -> int:
        return weight_bytes(self._matrices[0])

    def multiply(self, x: Tensor, ids: Tensor) -> Tensor:
        """Each row of x by the expert with its id, in f32 and in PyTorch."""
        out = x.new_empty(len(x), self.channels, dtype=torch.float32)
        for index, weight in enumerate(self._matrices):
            dense = self.storage.code == "float"
            matrix = x.new_empty(
                self.channels, self.depth, dtype=self.dtype if dense else out.dtype
            )
            if dense:
                channels = torch.arange(self.channels, device=x.device)
                ops.gather_packed_rows(matrix, weight["codes"], channels)
            else:
                ops.dequantize_weight(matrix, **weight)
            own = ids % DISTINCT == index
            out[own] = x[own].float() @ matrix.float().T
        return out


def random_routes(tokens: int, routes: int, experts: int, skewed: bool) -> Tensor:
    """Distinct ids for each token. When skewed, expert i has odds of 1 / (i + 1)."""
    odds = 1 / torch.arange(1, experts + 1) if skewed else torch.ones(experts)
    return torch.multinomial(odds.expand(tokens, -1), routes).int()


def relabelled(ids: Tensor, experts: int) -> list[Tensor]:
    """The same routing several times, each to the experts that have been out of use longest."""
    used, ranks = ids.unique(return_inverse=True)
    labels = torch.randperm(experts, dtype=torch.int32)
    return [labels[(ranks + draw * len(used)) % experts] for draw in range(_DRAWS)]
