"""A decoder layer of a transformers model, with its own paged attention."""

from typing import Any

from torch import Tensor

from tilewright import ops
from tilewright.integrations.decoder_layer import Architecture, Buffers, DecoderLayer
from tilewright.integrations.matrices import Weights
from tilewright.integrations.transformers._batch import Placement
from tilewright.integrations.transformers._cache import PagedLayer
from tilewright.integrations.transformers._feed_forward import feed_forward
from tilewright.integrations.transformers._modules import InferenceOnly, PackedLinear


class FusedLayer(InferenceOnly):
    def __init__(
        self, layer: Any, architecture: Architecture, window: int, weights: Weights | None
    ) -> None:
        attention = layer.self_attn
        super().__init__(attention.q_proj.weight)
        projections = (
            PackedLinear(attention.q_proj, attention.k_proj, attention.v_proj, weights=weights),
            PackedLinear(attention.o_proj, weights=weights),
        )
        mlp = feed_forward(layer, weights)
        self.core = DecoderLayer(layer, attention, projections, mlp, architecture)
        self._scale = float(attention.scaling)
        sinks = getattr(attention, "sinks", None)
        self._sinks = None if sinks is None else sinks.detach().float().clone()
        self.window = window

    def forward(
        self, buffers: Buffers, place: Placement, cos_sin: Tensor, cache: PagedLayer
    ) -> None:
        """Updates `buffers.hidden`. `cos_sin` has a row for each token."""
        self.core.before_attention(buffers, buffers.token_numbers, cos_sin)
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
            sinks=self._sinks,
        )
        self.core.after_attention(buffers)
