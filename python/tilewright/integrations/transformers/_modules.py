"""Modules that hold their weights as the kernels want them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from tilewright import ops
from tilewright.integrations.matrices import (
    FloatMatrix,
    Matrix,
    QuantizedMatrix,
    Weights,
    quantize_weight,
)


def refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"an accelerated model cannot {action}: its weights are packed for inference. "
        "Do that before tilewright.accelerate, or load the model again"
    )


def refuse_gradients(x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        refuse("compute gradients")


class InferenceOnly(nn.Module):
    """Raises on whatever would treat packed weights as ordinary ones."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.training = False
        self._dtype, self._device = weight.dtype, weight.device

    def train(self, mode: bool = True) -> Self:
        if mode:
            refuse("be trained")
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        if moved.dtype is not self._dtype or moved.device != self._device:
            refuse("change dtype or device")
        return self

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        refuse("be saved")

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        refuse("load weights")


class PackedWeight:
    """A matrix that never changes, so that copies of a model share it."""

    __slots__ = ("matrix",)

    def __init__(self, matrix: FloatMatrix | QuantizedMatrix) -> None:
        self.matrix = matrix

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        refuse("be saved")


class PackedLinear(InferenceOnly):
    """One or more `nn.Linear` layers with the same input, as one."""

    def __init__(
        self,
        *linears: nn.Linear,
        weights: Weights | None = None,
        packed: PackedWeight | None = None,
    ) -> None:
        super().__init__(linears[0].weight)
        self.packed = packed or PackedWeight(_stacked(linears, weights))
        self.in_features, self.out_features = linears[0].weight.shape[1], self.matrix.channels
        self.bias: Tensor | None = None
        if any(getattr(linear, "bias", None) is not None for linear in linears):  # Or routers.
            self.bias = torch.cat([_bias_of(linear) for linear in linears])

    @property
    def matrix(self) -> Matrix:
        return self.packed.matrix

    def forward(self, x: Tensor) -> Tensor:
        refuse_gradients(x)
        return self.matrix.product(x, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def _stacked(
    linears: Sequence[nn.Linear], weights: Weights | None
) -> FloatMatrix | QuantizedMatrix:
    parts = [linear.weight.detach() for linear in linears]
    weight = parts[0] if len(parts) == 1 else torch.cat(parts)
    if weights is None:
        return FloatMatrix(weight)
    return QuantizedMatrix(quantize_weight(weight, weights).packed())


def _bias_of(linear: nn.Linear) -> Tensor:
    bias: Tensor | None = linear.bias
    return (linear.weight.new_zeros(linear.out_features) if bias is None else bias).detach().float()


class PackedEmbedding(InferenceOnly):
    """Looks rows up in a packed matrix, which a tied output layer can then share."""

    def __init__(self, embedding: nn.Embedding, as_int8: bool = False) -> None:
        table = embedding.weight
        super().__init__(table)
        # Codes stay in rows, which the output layer reads in place.
        matrix = QuantizedMatrix(quantize_weight(table, "int8")) if as_int8 else FloatMatrix(table)
        self.packed = PackedWeight(matrix)
        self.num_embeddings, self.embedding_dim = table.shape
        scale = getattr(embedding, "embed_scale", None)  # Gemma's.
        self.scale: Tensor | None = None if scale is None else scale.to(self._dtype, copy=True)

    def forward(self, input_ids: Tensor) -> Tensor:
        # The op takes a negative id for padding, and on a GPU reports a large one only later.
        lowest, highest = map(int, input_ids.cpu().aminmax()) if input_ids.numel() else (0, 0)
        if lowest < 0:
            raise ValueError(f"token ids must be 0 or more, got {lowest}")
        if highest >= self.num_embeddings:
            raise ValueError(f"token ids must be below {self.num_embeddings}, got {highest}")
        shape = (*input_ids.shape, self.embedding_dim)
        out, matrix = torch.empty(shape, dtype=self._dtype, device=self._device), self.packed.matrix
        if isinstance(matrix, FloatMatrix):
            ops.gather_packed_rows(out, matrix.packed, input_ids)
        else:
            codes, scales = matrix.weight[:2]
            assert scales is not None
            ops.dequantize(out, codes[input_ids], scales[input_ids.flatten()])
        return out if self.scale is None else out.mul_(self.scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
