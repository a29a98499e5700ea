"""The `forward` of an accelerated decoder: the stack between the embedding and the output layer."""

import weakref
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from tilewright.integrations.decoder_layer import Architecture, Buffers, Norm, rotary_table
from tilewright.integrations.feed_forward import Mixture
from tilewright.integrations.transformers._batch import Batch
from tilewright.integrations.transformers._cache import CACHE_ARGUMENT, cached_columns, paged_layers
from tilewright.integrations.transformers._guards import PADDING_MASK
from tilewright.integrations.transformers._modules import refuse_gradients

_UNSUPPORTED_ARGUMENTS = ("cu_seq_lens_q", "seq_idx", "block_sequence_ids")
_TIE = "tie_last_hidden_states"  # Whether the last hidden state has been through the final norm.
_CAN_UNTIE = not transformers.__version__.startswith("5.17.")  # That release ignores it.


class DecoderForward:
    def __init__(
        self, decoder: Any, architecture: Architecture, rope_kinds: list[str | None]
    ) -> None:
        """`rope_kinds` names each layer's rotary table, in models that have more than one."""
        # Not the decoder, which holds this object: a cycle would keep the weights after `del`.
        self._parts = decoder._modules
        self._config = decoder.config
        self._architecture = architecture
        self._rope_kinds = rope_kinds
        self._window = min((layer.window for layer in decoder.layers if layer.window), default=0)
        self._embedding_scale = getattr(decoder, "embedding_multiplier", 1.0)
        self._has_routers = hasattr(decoder.config, "output_router_logits")

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        config = self._config
        layers = list(self._parts["layers"])[: config.num_hidden_layers]  # Early exit lowers it.
        _check_options(options, config)
        embedded = self._embed(input_ids, inputs_embeds)
        rows, columns, _ = embedded.shape

        cache = options.get(CACHE_ARGUMENT, past_key_values)
        earlier = cached_columns(cache, len(layers))
        makes_cache = cache is None and (config.use_cache if use_cache is None else use_cache)
        # transformers reads jumps in the positions as new sequences if it has no cache yet when it
        # builds its masks. A multimodal model builds them before its decoder makes one.
        wrapped = isinstance(attention_mask, dict) and PADDING_MASK in attention_mask
        mask = attention_mask[PADDING_MASK] if wrapped else attention_mask
        jumps_split = mask is None and cache is None and (wrapped or not makes_cache)
        if position_ids is None:
            past = 0 if earlier is None else earlier.shape[1]
            position_ids = torch.arange(past, past + columns, device=embedded.device).unsqueeze(0)
        else:
            _check_positions(position_ids, rows, columns, jumps_split)
        batch = Batch((rows, columns), mask, earlier, embedded.device)
        batch.check_window(self._window)
        kinds = dict.fromkeys(self._rope_kinds)
        tables = {kind: self._cos_sin(kind, position_ids, batch) for kind in kinds}

        cache = DynamicCache() if makes_cache else cache
        layer_caches = paged_layers(cache, len(layers))
        buffers = Buffers(batch.unpad(embedded), self._architecture)
        for layer_cache in layer_caches:
            layer_cache.reserve(batch.real, batch.pages_per_row, buffers.key)
        place = batch.place(layer_caches[0].pages_per_row)
        wanted = options.get("output_hidden_states")
        keeps_states = config.output_hidden_states if wanted is None else wanted
        wanted = options.get("output_router_logits")
        keeps_routing = self._has_routers and (
            config.output_router_logits if wanted is None else wanted
        )
        states, routing = [], []

        def keep_state() -> None:
            if keeps_states:
                states.append(batch.pad(buffers.hidden.to(embedded.dtype, copy=True)))

        def run_layers() -> None:
            keep_state()
            for layer, kind, own in zip(layers, self._rope_kinds, layer_caches, strict=False):
                layer(buffers, place, tables[kind], own)
                keep_state()
                if keeps_routing and isinstance(mixture := layer.core.feed_forward, Mixture):
                    logits = mixture.logits(buffers.scratch).to(embedded.dtype, copy=True)
                    routing.append(batch.pad(logits).flatten(0, 1))

        decodes = columns == 1 and earlier is not None
        if embedded.is_cuda and decodes and not (keeps_states or keeps_routing):
            key = weakref.ref(self), [each.key_pages.data_ptr() for each in layer_caches]
            tensors = (buffers.hidden, *place, *tables.values())
            layer_caches[0].replay.run(key, run_layers, tensors, buffers)
        else:
            run_layers()

        last = batch.pad(
            buffers.normalize(Norm(self._parts["norm"], self._architecture.norm_offset))
        )
        untied = _CAN_UNTIE and options.get(_TIE, getattr(config, _TIE, None)) is False
        if keeps_states and not untied:
            states[-1] = last
        fields = (last, cache, tuple(states) or None)
        if self._has_routers:
            output = MoeModelOutputWithPast(*fields, router_logits=tuple(routing) or None)
        else:
            output = BaseModelOutputWithPast(*fields)
        return output.to_tuple() if options.get("return_dict") is False else output

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of `input_ids` and `inputs_embeds`")
        table, weight = self._parts["embed_tokens"], self._parts["norm"].weight
        embedded: Tensor = table(input_ids) if inputs_embeds is None else inputs_embeds
        refuse_gradients(embedded)
        if embedded.shape[2:] != weight.shape or not embedded.numel():
            raise ValueError(
                f"the input must be at least one token, as [batch, tokens] or embedded as "
                f"[batch, tokens, {len(weight)}], got {list(embedded.shape)} once embedded"
            )
        if embedded.device != weight.device:
            raise ValueError(f"`inputs_embeds` must be on {weight.device}, got {embedded.device}")
        if embedded.dtype is not weight.dtype:
            raise TypeError(f"`inputs_embeds` must be {weight.dtype}, got {embedded.dtype}")
        scale = self._embedding_scale
        return embedded.detach() if scale == 1 else embedded.detach() * scale

    def _cos_sin(self, kind: str | None, position_ids: Tensor, batch: Batch) -> Tensor:
        module, head_size = self._parts["rotary_emb"], self._architecture.head_size
        table = rotary_table(module, head_size, position_ids, *([kind] if kind else []))
        return batch.unpad(table.expand(*batch.shape, -1)).contiguous()


def _check_positions(positions: Tensor, rows: int, columns: int, jumps_split: bool) -> None:
    if positions.shape not in ((rows, columns), (1, columns)):
        raise ValueError(
            f"`position_ids` must have shape [{rows} or 1, {columns}], got {list(positions.shape)}"
        )
    if jumps_split and (positions.diff() != 1).any():
        raise ValueError("sequences packed into one row by `position_ids` are not supported")


def _check_options(options: dict[str, Any], config: Any) -> None:
    if options.get("output_attentions") or config.output_attentions:
        raise ValueError(
            "an accelerated model cannot return attention weights: it never forms them"
        )
    if options.get("is_causal") is False:
        raise ValueError("an accelerated model supports causal attention only")
    if not isinstance(options.get("output_hidden_states"), bool | None):
        raise ValueError("an accelerated model takes True or False for `output_hidden_states`")
    for name in _UNSUPPORTED_ARGUMENTS:
        if options.get(name) is not None:
            raise ValueError(f"an accelerated model does not support `{name}`")
