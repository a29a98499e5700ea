"""The experts of a layer, packed, behind one call whatever their format."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor

from tilewright import ops
from tilewright.integrations.matrices import Codes, Weights, quantize_weight


class Stack(NamedTuple):
    """One projection of all experts. Its tensors have the experts as their first dimension."""

    weight: Codes
    bias: Tensor | None

    @classmethod
    def pack(cls, count: int, matrix: Callable[[int], Codes], bias: Tensor | None = None) -> Self:
        """An expert at a time, so that what `matrix` has to make is never the size of a layer."""
        for index in range(count):
            packed = matrix(index).packed()
            if index == 0:
                stack = packed.map(lambda part: part.new_empty((count, *part.shape)))
            for whole, part in zip(stack, packed, strict=True):
                if isinstance(whole, Tensor) and isinstance(part, Tensor):
                    whole[index] = part
        return cls(stack, None if bias is None else bias.detach().float().clone())

    @classmethod
    def from_codes(cls, codes: Codes, bias: Tensor | None = None) -> Self:
        return cls.pack(len(codes.codes), lambda index: codes.map(lambda part: part[index]), bias)

    @classmethod
    def from_floats(cls, floats: Tensor, bias: Tensor | None, weights: Weights | None) -> Self:
        if weights is None:
            return cls.from_codes(Codes(floats.detach(), code="float"), bias)
        return cls.pack(len(floats), lambda index: quantize_weight(floats[index], weights), bias)

    @property
    def channels(self) -> int:
        return self.weight.codes.shape[1]

    def multiply(self, out: Tensor, x: Tensor, ids: Tensor) -> None:
        """As `ops.grouped_linear`."""
        ops.grouped_linear(out, x, ids=ids, bias=self.bias, **self.weight._asdict())


class Gating(NamedTuple):
    """What an expert does between its projections, as `ops.activate` takes it."""

    activation: ops.Activation
    gate: ops.Gate = "halves"
    alpha: float = 1.702
    limit: float = 7.0


class Experts:
    """It never changes, so copies of a model share it."""

    def __init__(
        self, up: Stack, down: Stack, gating: Gating, x_code: ops.InputCode = "none"
    ) -> None:
        self.up, self.down, self.gating = up, down, gating
        arguments: dict[str, Any] = gating._asdict()
        for name, stack in (("up", up), ("down", down)):
            for field, value in (*stack.weight._asdict().items(), ("bias", stack.bias)):
                shared = isinstance(value, str | int)
                arguments[field if shared else f"{name}_{field}"] = value
        self.mix: Callable[..., None] = partial(ops.mix_experts, x_code=x_code, **arguments)
        """Takes `out`, `x`, `ids`, `route_weights` and `residual`."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
