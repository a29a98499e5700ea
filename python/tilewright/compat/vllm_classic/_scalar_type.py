"""The types of weight codes, as arguments name them."""

from dataclasses import dataclass
from typing import Protocol

from tilewright import ops

_UNSIGNED_CODES: dict[int, ops.WeightCode] = {2: "uint2", 3: "uint3", 4: "uint4", 8: "uint8"}


class AnyScalarType(Protocol):
    """What the adapters read of a `ScalarType`, ours or vLLM's."""

    @property
    def size_bits(self) -> int: ...
    @property
    def bias(self) -> int: ...
    def is_signed(self) -> bool: ...
    def is_integer(self) -> bool: ...


@dataclass(frozen=True)
class ScalarType:
    """An unsigned code of `size_bits` bits, whose value is what is stored less `bias`."""

    size_bits: int
    bias: int = 0

    @classmethod
    def uint(cls, size_bits: int, bias: int | None) -> "ScalarType":
        return cls(size_bits, bias or 0)

    def min(self) -> int:
        return -self.bias

    def max(self) -> int:
        return (1 << self.size_bits) - 1 - self.bias

    def is_signed(self) -> bool:
        return False

    def is_integer(self) -> bool:
        return True

    def is_floating_point(self) -> bool:
        return False

    def has_bias(self) -> bool:
        return self.bias != 0

    def __str__(self) -> str:
        return f"uint{self.size_bits}" + (f"b{self.bias}" if self.bias else "")


class scalar_types:  # noqa: N801
    uint4 = ScalarType(4)
    uint8 = ScalarType(8)
    uint4b8 = ScalarType(4, 8)
    uint8b128 = ScalarType(8, 128)


def code_of_bits(op: str, name: str, bits: int, widths: tuple[int, ...] = (4, 8)) -> ops.WeightCode:
    if bits not in widths:
        raise ValueError(f"{op}: `{name}` must be one of {', '.join(map(str, widths))}, got {bits}")
    return _UNSIGNED_CODES[bits]


def code_of_type(op: str, name: str, kind: AnyScalarType) -> ops.WeightCode:
    if not hasattr(kind, "size_bits"):
        raise TypeError(f"{op}: `{name}` must be a ScalarType, got {type(kind).__name__}")
    if kind.is_signed() or not kind.is_integer() or kind.size_bits not in (4, 8):
        raise ValueError(f"{op}: `{name}` must be unsigned, of 4 or 8 bits, got {kind}")
    return _UNSIGNED_CODES[kind.size_bits]
