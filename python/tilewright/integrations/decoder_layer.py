"""A decoder layer in a few kernel calls, around the attention that its engine supplies.

The residual stream is f32 in every model. A few of its channels grow so large that rounding it to
16 bits after each layer would be the main source of error in the logits.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.feed_forward import Mixture, Mlp, Projection, Scratch, project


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
    norm_offset: float
    branch_scale: float = 1.0
    """Multiplies what each half of a layer adds to the residual stream."""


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
        self.scratch = Scratch(self.normed)
        self.token_numbers = torch.arange(tokens, device=embedded.device)

    def normalize(self, norm: Norm) -> Tensor:
        """The norm of `hidden`, in the model's dtype."""
        norm(self.normed, self.hidden)
        return self.normed


class DecoderLayer:
    def __init__(
        self,
        layer: Any,
        attention: Any,
        projections: tuple[Projection, Projection],
        feed_forward: Mlp | Mixture,
        architecture: Architecture,
    ) -> None:
        """`layer` and `attention` have the norms, under the names that transformers and vLLM share.

        `projections` are the one for the query, key and value, and the one for their output.
        """
        self._qkv, self._output = projections
        self.feed_forward = feed_forward
        self._branch_scale, norm_offset = architecture.branch_scale, architecture.norm_offset
        self._attention_norm = Norm(layer.input_layernorm, norm_offset)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            dtype = attention.q_norm.weight.dtype
            self._head_norms = (
                Norm(attention.q_norm, norm_offset, dtype),
                Norm(attention.k_norm, norm_offset, dtype),
            )
            self._norms_span_heads = len(attention.q_norm.weight) != architecture.head_size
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
        project(buffers.qkv, buffers.normalize(self._attention_norm), self._qkv)
        if self._head_norms is not None:
            for norm, heads in zip(self._head_norms, (buffers.query, buffers.key), strict=True):
                rows = heads.flatten(1) if self._norms_span_heads else heads
                norm(rows, rows)
        ops.rotary(buffers.query, buffers.key, table_rows, cos_sin)

    def after_attention(self, buffers: Buffers) -> None:
        """Takes `attended`, and updates `hidden`."""
        hidden, branch, normed = buffers.hidden, buffers.branch, buffers.normed
        if self._branch_norms is None and self._branch_scale == 1:
            project(hidden, buffers.attended, self._output, residual=hidden)
            self._mlp_norm(normed, hidden)
            self.feed_forward(hidden, normed, hidden, buffers.scratch)
        else:
            project(branch, buffers.attended, self._output)
            self._mlp_norm(normed, self._finish(branch, 0), residual=hidden)
            self.feed_forward(branch, normed, None, buffers.scratch)
            hidden.add_(self._finish(branch, 1))

    def _finish(self, branch: Tensor, half: int) -> Tensor:
        if self._branch_norms is not None:
            self._branch_norms[half](branch, branch)
        return branch if self._branch_scale == 1 else branch.mul_(self._branch_scale)


def rotary_table(module: Any, head_size: int, position_ids: Tensor, *kind: str) -> Tensor:
    """A row for each position, from transformers' own module, so that any rope scaling works."""
    cos, sin = module(position_ids.new_empty(0, dtype=torch.float32), position_ids, *kind)
    half = head_size // 2  # Most models repeat each angle.
    return torch.cat((cos[..., :half], sin[..., :half]), -1)
