"""The second half of a decoder layer: one gated MLP, or a router and its experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.matrices import Matrix


class Projection(Protocol):
    @property
    def matrix(self) -> Matrix: ...

    @property
    def bias(self) -> Tensor | None: ...


class ExpertLayer(Protocol):
    @property
    def mix(self) -> Callable[..., None]:
        """As `Experts.mix`."""


def project(out: Tensor, x: Tensor, by: Projection, residual: Tensor | None = None) -> None:
    by.matrix.multiply(out, x, by.bias, residual=residual)


class Scratch(dict[tuple[str, int, torch.dtype], Tensor]):
    """`scratch[name, width, dtype]` has a row for each token. Layers that ask alike share it."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = tokens

    def __missing__(self, key: tuple[str, int, torch.dtype]) -> Tensor:
        self[key] = self._tokens.new_empty((len(self._tokens), key[1]), dtype=key[2])
        return self[key]


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection
    activation: ops.Activation

    def __call__(self, out: Tensor, x: Tensor, residual: Tensor | None, scratch: Scratch) -> None:
        matrix = self.gate_up.matrix
        gated = scratch["gated", matrix.channels // 2, x.dtype]
        matrix.multiply(gated, x, self.gate_up.bias, self.activation, "halves")
        project(out, gated, self.down, residual)


@dataclass(frozen=True)
class Mixture:
    router: Projection
    experts: ExpertLayer
    routes: int
    renormalize: bool
    scoring: ops.Scoring = "softmax"
    shared: "Mixture | None" = None
    """Adds its own result. A shared expert with a gate is a mixture of one."""

    def logits(self, scratch: Scratch) -> Tensor:
        """In f32: rounding them would change the choice between experts that nearly tie."""
        return scratch[f"logits for {self.scoring}", self.router.matrix.channels, torch.float32]

    def __call__(self, out: Tensor, x: Tensor, residual: Tensor | None, scratch: Scratch) -> None:
        logits = self.logits(scratch)
        weights = scratch["weights", self.routes, torch.float32]
        ids = scratch["ids", self.routes, torch.int32]
        project(logits, x, self.router)
        ops.route_tokens(weights, ids, logits, scoring=self.scoring, renormalize=self.renormalize)
        self.experts.mix(out, x, ids, weights, residual=residual)
        if self.shared is not None:
            self.shared(out, x, out, scratch)
