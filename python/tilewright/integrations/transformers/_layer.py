"""A decoder layer of a transformers model, with its own paged attention."""

from typing import Any

from torch import Tensor

from tilewright import ops
from tilewright.integrations.dense_layer import Architecture, Buffers, DenseLayer
from tilewright.integrations.matrices import Weights
from tilewright.integrations.transformers._batch import Placement
from tilewright.integrations.transformers._cache import PagedLayer
from tilewright.integrations.transformers._checks import ACTIVATION_OF_CLASS
from tilewright.integrations.transformers._modules import InferenceOnly, PackedLinear


class FusedLayer(InferenceOnly):
    def __init__(
        self, layer: Any, architecture: Architecture, window: int, weights: Weights | None
    ) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        super().__init__(attention.q_proj.weight)
        projections = (
            PackedLinear(attention.q_proj, attention.k_proj, attention.v_proj, weights=weights),
            PackedLinear(attention.o_proj, weights=weights),
            PackedLinear(mlp.gate_proj, mlp.up_proj, weights=weights),
            PackedLinear(mlp.down_proj, weights=weights),
        )
        activation = ACTIVATION_OF_CLASS[type(mlp.act_fn)]
        self._dense = DenseLayer(layer, projections, activation, architecture.norm_offset)
        self._scale = float(attention.scaling)
        self.window = window

    def forward(
        self, buffers: Buffers, place: Placement, cos_sin: Tensor, cache: PagedLayer
    ) -> None:
        """Updates `buffers.hidden`. `cos_sin` has a row for each token."""
        self._dense.before_attention(buffers, buffers.token_numbers, cos_sin)
        keys, values = cache.key_pages, cache.value_pages
        ops.write_kv_cache(keys, values, buffers.key, buffers.value, place.slots, layout="packed")
        ops.paged_attention(
            buffers.attended_heads,
            buffers.query,
            keys,
            values,
            place.page_table,
            place.query_starts,
            place.key_counts,
            layout="packed",
            scale=self._scale,
            window=self.window,
        )
        self._dense.after_attention(buffers)
