"""Modules that hold their weights as the kernels want them."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from tilewright import ops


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
    """Matrices stacked by rows and packed. It never changes, so copies of a model share it."""

    __slots__ = ("tensor",)

    def __init__(self, *matrices: Tensor) -> None:
        with torch.no_grad():
            plain = matrices[0].contiguous() if len(matrices) == 1 else torch.cat(matrices)
        self.tensor = torch.empty_like(plain)
        ops.pack_weight(self.tensor, plain)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        refuse("be saved")


class PackedLinear(InferenceOnly):
    """One or more `nn.Linear` layers with the same input, as one."""

    def __init__(self, *linears: nn.Linear, packed: PackedWeight | None = None) -> None:
        super().__init__(linears[0].weight)
        self.packed = packed or PackedWeight(*(linear.weight for linear in linears))
        self.out_features, self.in_features = self.packed.tensor.shape
        self.bias: Tensor | None = None
        if any(linear.bias is not None for linear in linears):
            self.bias = torch.cat([_bias_of(linear) for linear in linears])

    @property
    def packed_weight(self) -> Tensor:
        return self.packed.tensor

    def forward(self, x: Tensor) -> Tensor:
        refuse_gradients(x)
        out = x.new_empty((*x.shape[:-1], self.out_features))
        ops.linear(out, x.contiguous(), self.packed.tensor, self.bias, layout="packed")
        return out

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def _bias_of(linear: nn.Linear) -> Tensor:
    bias: Tensor | None = linear.bias
    return (linear.weight.new_zeros(linear.out_features) if bias is None else bias).detach().float()


class PackedEmbedding(InferenceOnly):
    """Looks rows up in a packed matrix, which a tied output layer can then share."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__(embedding.weight)
        self.packed = PackedWeight(embedding.weight)
        self.num_embeddings, self.embedding_dim = self.packed.tensor.shape
        scale = getattr(embedding, "embed_scale", None)  # Gemma's.
        self.scale: Tensor | None = None if scale is None else scale.to(self._dtype, copy=True)

    def forward(self, input_ids: Tensor) -> Tensor:
        # The op takes a negative id for padding, and on a GPU reports a large one only later.
        lowest, highest = map(int, input_ids.cpu().aminmax()) if input_ids.numel() else (0, 0)
        if lowest < 0:
            raise ValueError(f"token ids must be 0 or more, got {lowest}")
        if highest >= self.num_embeddings:
            raise ValueError(f"token ids must be below {self.num_embeddings}, got {highest}")
        out = self.packed.tensor.new_empty((*input_ids.shape, self.embedding_dim))
        ops.gather_packed_rows(out, self.packed.tensor, input_ids)
        return out if self.scale is None else out.mul_(self.scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
