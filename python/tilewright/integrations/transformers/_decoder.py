"""The `forward` of an accelerated decoder: the stack between the embedding and the output layer."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from tilewright.integrations.transformers._batch import Batch
from tilewright.integrations.transformers._cache import CACHE_ARGUMENT, PagedLayer, paged_layers
from tilewright.integrations.transformers._layer import Architecture, Buffers
from tilewright.integrations.transformers._modules import refuse

PADDING_MASK = "tilewright_padding"
"""A key under which a mask passes, untouched, through a model that would otherwise expand it."""

_UNSUPPORTED_ARGUMENTS = ("cu_seq_lens_q", "seq_idx", "block_sequence_ids")


class DecoderForward:
    def __init__(
        self, decoder: Any, architecture: Architecture, rope_kinds: list[str | None]
    ) -> None:
        """`rope_kinds` names each layer's rotary table, in models that have more than one."""
        self._decoder = decoder
        self._architecture = architecture
        self._rope_kinds = rope_kinds
        self._final_norm = architecture.norm(decoder.norm)
        self._window = min((layer.window for layer in decoder.layers if layer.window), default=0)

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
        decoder, config = self._decoder, self._decoder.config
        _check_options(options, config)
        embedded = self._embed(input_ids, inputs_embeds)
        rows, columns, _ = embedded.shape

        cache = options.get(CACHE_ARGUMENT, past_key_values)
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        count = len(decoder.layers)
        layers = [PagedLayer()] * count if cache is None else paged_layers(cache, count)
        past = layers[0].get_seq_length()

        if isinstance(attention_mask, dict):
            attention_mask = attention_mask.get(PADDING_MASK, attention_mask)
        if position_ids is None:
            position_ids = torch.arange(past, past + columns).unsqueeze(0)
        elif cache is None and attention_mask is None and (position_ids.diff() != 1).any():
            raise ValueError("sequences packed into one row by `position_ids` are not supported")
        batch = Batch((rows, columns), attention_mask, layers[0].real if past else None)
        batch.check_window(self._window)
        tables = {kind: self._cos_sin(kind, position_ids, batch) for kind in set(self._rope_kinds)}

        hidden = batch.unpad(embedded).clone(memory_format=torch.contiguous_format)
        buffers = Buffers(hidden, self._architecture)
        wanted = options.get("output_hidden_states")
        keeps_states = config.output_hidden_states if wanted is None else wanted
        states = []
        for layer, kind, layer_cache in zip(decoder.layers, self._rope_kinds, layers, strict=True):
            if keeps_states:
                states.append(batch.pad(hidden.clone()))
            layer(buffers, batch, tables[kind], layer_cache)
        self._final_norm(hidden, hidden)

        last = batch.pad(hidden)
        output = BaseModelOutputWithPast(last, cache, (*states, last) if keeps_states else None)
        return output.to_tuple() if options.get("return_dict") is False else output

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of `input_ids` and `inputs_embeds`")
        embedded = self._decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if embedded.requires_grad and torch.is_grad_enabled():
            refuse("compute gradients")
        weight = self._final_norm.weight
        if embedded.shape[2:] != weight.shape or not embedded.numel():
            raise ValueError(
                f"the input must be at least one token, as [batch, tokens] or embedded as "
                f"[batch, tokens, {len(weight)}], got {list(embedded.shape)} once embedded"
            )
        if embedded.dtype is not weight.dtype:
            raise TypeError(f"`inputs_embeds` must be {weight.dtype}, got {embedded.dtype}")
        return embedded.detach()

    def _cos_sin(self, kind: str | None, position_ids: Tensor, batch: Batch) -> Tensor:
        """The model's own module computes the angles, so every kind of rope scaling works."""
        as_f32 = torch.empty(0, dtype=torch.float32)
        cos, sin = self._decoder.rotary_emb(as_f32, position_ids, *([kind] if kind else []))
        half = cos.shape[-1] // 2  # It repeats each angle.
        table = torch.cat((cos[..., :half], sin[..., :half]), -1)
        return batch.unpad(table.expand(*batch.shape, -1))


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
