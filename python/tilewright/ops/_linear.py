from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Activation, Gate, Layout


@op
def pack_weight(packed: Written, weight: Tensor) -> None:
    """Permute each matrix of `weight` `[..., n, k]` into the order that `linear` reads fastest.

    `packed` is contiguous, with the same shape and dtype. The order may change between releases,
    so do not save it.
    """


@op
def gather_packed_rows(out: Written, packed: Tensor, indices: Tensor) -> None:
    """out[i] = row `indices[i]` of the matrix that was packed. A negative index gives zeros."""


@op
def linear(
    out: Written,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    layout: Layout = "rows",
    activation: Activation = "identity",
    gate: Gate = "none",
    alpha: float = 1.702,
    limit: float = 7.0,
    residual: Tensor | None = None,
) -> None:
    """out = activation(x · weightᵀ + bias) + residual, summed in f32 and rounded once.

    x is `[..., k]` and weight `[n, k]`, in one dtype; pass `layout="packed"` for a weight from
    `pack_weight`. out is `[..., n]`, or `[..., n/2]` with a gate (see `activate`), and may be
    `residual`. out, bias and residual may each have any float dtype.
    """
