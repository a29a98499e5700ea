"""A decoder layer in nine kernel calls.

The residual stream is f32 in every model. A few of its channels grow so large that rounding it to
16 bits after each layer would be the main source of error in the logits.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.transformers._batch import Batch
from tilewright.integrations.transformers._cache import PagedLayer
from tilewright.integrations.transformers._checks import ACTIVATION_OF_CLASS
from tilewright.integrations.transformers._modules import InferenceOnly, Norm, PackedLinear


@dataclass(frozen=True)
class Architecture:
    """What a model's configuration says about all of its layers."""

    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int
    norm_offset: float

    def norm(self, module: Any, dtype: torch.dtype = torch.float32) -> Norm:
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(module.weight.to(dtype), eps, self.norm_offset)


class Buffers:
    """What all layers of one forward pass write in turn, with its views made once."""

    def __init__(self, embedded: Tensor, shape: Architecture) -> None:
        tokens = len(embedded)
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.hidden = embedded.new_empty(embedded.shape, dtype=torch.float32).copy_(embedded)
        self.wide = torch.empty_like(self.hidden)
        self.normed = embedded.new_empty(embedded.shape)
        self.qkv = embedded.new_empty((tokens, sum(heads) * shape.head_size))
        self.query, self.key, self.value = self.qkv.unflatten(1, (sum(heads), -1)).split(heads, 1)
        self.attended_heads = embedded.new_empty((tokens, shape.heads, shape.head_size))
        self.attended = self.attended_heads.flatten(1)
        self.gated = embedded.new_empty((tokens, shape.intermediate_size))
        self.table_rows = torch.arange(tokens)

    def normalize(self, norm: Norm, add_wide: bool = False) -> Tensor:
        """The norm of `hidden` in the model's dtype, after adding `wide` to it if asked."""
        if add_wide:
            norm(self.normed, self.wide, residual=self.hidden)
        else:
            norm(self.normed, self.hidden)
        return self.normed


class FusedLayer(InferenceOnly):
    def __init__(self, layer: Any, architecture: Architecture, window: int) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        super().__init__(attention.q_proj.weight.dtype)
        # A tuple, because looking up a child module takes longer than launching its kernel.
        self._linears = (
            PackedLinear(attention.q_proj, attention.k_proj, attention.v_proj),
            PackedLinear(attention.o_proj),
            PackedLinear(mlp.gate_proj, mlp.up_proj),
            PackedLinear(mlp.down_proj),
        )
        self._activation = ACTIVATION_OF_CLASS[type(mlp.act_fn)]
        self._scale = float(attention.scaling)
        self.window = window

        norm = architecture.norm
        self._attention_norm = norm(layer.input_layernorm)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            self._head_norms = (
                norm(attention.q_norm, self._dtype),
                norm(attention.k_norm, self._dtype),
            )
        # Gemma also normalises what each half of the layer adds, and reuses one name for that.
        self._output_norms = None
        if hasattr(layer, "pre_feedforward_layernorm"):
            self._mlp_norm = norm(layer.pre_feedforward_layernorm)
            self._output_norms = (
                norm(layer.post_attention_layernorm),
                norm(layer.post_feedforward_layernorm),
            )
        else:
            self._mlp_norm = norm(layer.post_attention_layernorm)

    def forward(self, buffers: Buffers, batch: Batch, cos_sin: Tensor, cache: PagedLayer) -> None:
        """Updates `buffers.hidden`. `cos_sin` has a row for each token."""
        qkv, output, gate_up, down = self._linears
        hidden, wide = buffers.hidden, buffers.wide

        normed = buffers.normalize(self._attention_norm)
        ops.linear(buffers.qkv, normed, qkv.packed.tensor, qkv.bias, layout="packed")
        self._attend(buffers, batch, cos_sin, cache)
        if self._output_norms is None:
            _project(hidden, buffers.attended, output, residual=hidden)
        else:
            _project(wide, buffers.attended, output)
            self._output_norms[0](wide, wide)

        normed = buffers.normalize(self._mlp_norm, add_wide=self._output_norms is not None)
        ops.linear(
            buffers.gated,
            normed,
            gate_up.packed.tensor,
            gate_up.bias,
            layout="packed",
            activation=self._activation,
            gate="halves",
        )
        if self._output_norms is None:
            _project(hidden, buffers.gated, down, residual=hidden)
        else:
            _project(wide, buffers.gated, down)
            self._output_norms[1](wide, wide)
            hidden.add_(wide)

    def _attend(self, buffers: Buffers, batch: Batch, cos_sin: Tensor, cache: PagedLayer) -> None:
        query, key = buffers.query, buffers.key
        if self._head_norms is not None:
            self._head_norms[0](query, query)
            self._head_norms[1](key, key)
        ops.rotary(query, key, buffers.table_rows, cos_sin)
        cache.reserve(batch.real, batch.pages_per_row, key)
        keys, values = cache.key_pages, cache.value_pages
        ops.write_kv_cache(keys, values, key, buffers.value, batch.slots, layout="packed")
        ops.paged_attention(
            buffers.attended_heads,
            query,
            keys,
            values,
            batch.page_table,
            batch.query_starts,
            batch.key_counts,
            layout="packed",
            scale=self._scale,
            window=self.window,
        )


def _project(out: Tensor, x: Tensor, linear: PackedLinear, residual: Tensor | None = None) -> None:
    ops.linear(out, x, linear.packed.tensor, linear.bias, layout="packed", residual=residual)
