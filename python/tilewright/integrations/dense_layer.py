"""A dense decoder layer in seven kernel calls, around the attention that its engine supplies.

The residual stream is f32 in every model. A few of its channels grow so large that rounding it to
16 bits after each layer would be the main source of error in the logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.matrices import Matrix


class Projection(Protocol):
    @property
    def matrix(self) -> Matrix: ...

    @property
    def bias(self) -> Tensor | None: ...


class Norm:
    """An RMS norm. Not a module: calling one costs more than this op does on one token."""

    __slots__ = ("eps", "offset", "weight")

    def __init__(self, module: Any, offset: float, dtype: torch.dtype = torch.float32) -> None:
        # A copy, because a view would keep the whole memory-mapped checkpoint alive.
        self.weight = module.weight.detach().to(dtype, copy=True)
        self.eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        self.offset = offset

    def __call__(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        """With `residual`, adds x to it in place and normalises the sum."""
        ops.rms_norm(
            out,
            x,
            self.weight,
            self.eps,
            weight_offset=self.offset,
            residual=residual,
            residual_out=residual,
        )


@dataclass(frozen=True)
class Architecture:
    """What a model's configuration says about all of its layers."""

    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int
    norm_offset: float


class Buffers:
    """What all layers of one forward pass write in turn, with its views made once."""

    def __init__(self, embedded: Tensor, shape: Architecture) -> None:
        tokens = len(embedded)
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.hidden = embedded.new_empty(embedded.shape, dtype=torch.float32).copy_(embedded)
        self.branch = torch.empty_like(self.hidden)
        self.normed = embedded.new_empty(embedded.shape)
        self.qkv = embedded.new_empty((tokens, sum(heads) * shape.head_size))
        self.query, self.key, self.value = self.qkv.unflatten(1, (sum(heads), -1)).split(heads, 1)
        self.attended_heads = embedded.new_empty((tokens, shape.heads, shape.head_size))
        self.attended = self.attended_heads.flatten(1)
        self.gated = embedded.new_empty((tokens, shape.intermediate_size))
        self.token_numbers = torch.arange(tokens, device=embedded.device)

    def normalize(self, norm: Norm) -> Tensor:
        """The norm of `hidden`, in the model's dtype."""
        norm(self.normed, self.hidden)
        return self.normed


class DenseLayer:
    def __init__(
        self,
        layer: Any,
        projections: Sequence[Projection],
        activation: ops.Activation,
        norm_offset: float,
    ) -> None:
        """`layer` has the norms, under the names that transformers and vLLM share.

        `projections` are those for the query, key and value; the output; the gate and up; and down.
        """
        self._qkv, self._output, self._gate_up, self._down = projections
        self._activation = activation
        self._attention_norm = Norm(layer.input_layernorm, norm_offset)
        self._head_norms = None
        if hasattr(attention := layer.self_attn, "q_norm"):
            dtype = attention.q_norm.weight.dtype
            self._head_norms = (
                Norm(attention.q_norm, norm_offset, dtype),
                Norm(attention.k_norm, norm_offset, dtype),
            )
        # Gemma also normalises what each half of the layer adds, and reuses one name for that.
        self._branch_norms = None
        if hasattr(layer, "pre_feedforward_layernorm"):
            self._mlp_norm = Norm(layer.pre_feedforward_layernorm, norm_offset)
            self._branch_norms = (
                Norm(layer.post_attention_layernorm, norm_offset),
                Norm(layer.post_feedforward_layernorm, norm_offset),
            )
        else:
            self._mlp_norm = Norm(layer.post_attention_layernorm, norm_offset)

    def before_attention(self, buffers: Buffers, table_rows: Tensor, cos_sin: Tensor) -> None:
        """Fills `query`, `key` and `value`. Each token is rotated by its row of `cos_sin`."""
        _project(buffers.qkv, buffers.normalize(self._attention_norm), self._qkv)
        query, key = buffers.query, buffers.key
        if self._head_norms is not None:
            self._head_norms[0](query, query)
            self._head_norms[1](key, key)
        ops.rotary(query, key, table_rows, cos_sin)

    def after_attention(self, buffers: Buffers) -> None:
        """Takes `attended`, and updates `hidden`."""
        hidden, branch, normed = buffers.hidden, buffers.branch, buffers.normed
        if self._branch_norms is None:
            _project(hidden, buffers.attended, self._output, residual=hidden)
            self._mlp_norm(normed, hidden)
        else:
            _project(branch, buffers.attended, self._output)
            self._branch_norms[0](branch, branch)
            self._mlp_norm(normed, branch, residual=hidden)
        gate_up = self._gate_up
        gate_up.matrix.multiply(buffers.gated, normed, gate_up.bias, self._activation, "halves")
        if self._branch_norms is None:
            _project(hidden, buffers.gated, self._down, residual=hidden)
        else:
            _project(branch, buffers.gated, self._down)
            self._branch_norms[1](branch, branch)
            hidden.add_(branch)


def rotary_table(module: Any, position_ids: Tensor, *kind: str) -> Tensor:
    """A row for each position, from transformers' own module, so that any rope scaling works."""
    cos, sin = module(position_ids.new_empty(0, dtype=torch.float32), position_ids, *kind)
    half = cos.shape[-1] // 2  # It repeats each angle.
    return torch.cat((cos[..., :half], sin[..., :half]), -1)


def _project(out: Tensor, x: Tensor, by: Projection, residual: Tensor | None = None) -> None:
    by.matrix.multiply(out, x, by.bias, residual=residual)
