"""Swaps the parts of a transformers model for ours."""

import logging
from dataclasses import dataclass
from typing import Any, get_args

from torch import nn

from tilewright import runtime
from tilewright.integrations.decoder_layer import Architecture
from tilewright.integrations.matrices import Weights
from tilewright.integrations.transformers import _checks, _guards
from tilewright.integrations.transformers._decoder import DecoderForward
from tilewright.integrations.transformers._layer import FusedLayer
from tilewright.integrations.transformers._modules import PackedEmbedding, PackedLinear

_logger = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Report:
    """`model.tilewright`."""

    left_alone: list[str]
    """The modules with weights that still run in PyTorch."""
    weights: Weights | None
    """What the linear layers were quantised to."""


def convert(model: Any, weights: Weights | None = None) -> None:
    if weights not in (None, *get_args(Weights)):
        raise ValueError(f"`weights` must be 'int8', 'fp8', 'int4' or None, got {weights!r}")
    if isinstance(report := getattr(model, "tilewright", None), Report):
        if weights not in (None, report.weights):
            raise ValueError(
                f"this model is already accelerated, with weights={report.weights!r}; "
                f"load it again for {weights!r}"
            )
        return
    if not hasattr(model, "base_model") or not hasattr(model, "config"):
        raise TypeError(f"accelerate takes a transformers model, got {type(model).__name__}")
    _checks.check_config(model.config)
    base = model.base_model
    decoder = getattr(base, "language_model", base)
    if isinstance(decoder, _guards.Guarded):
        raise ValueError("this model's decoder is already accelerated, through another model")
    _checks.check_decoder(decoder, quantizes=weights is not None)
    dtype, device = decoder.embed_tokens.weight.dtype, decoder.embed_tokens.weight.device
    back_end = runtime.active_isa() if device.type == "cpu" else device

    model.eval().requires_grad_(False)
    _convert_embeddings(model, decoder, quantizes=weights is not None)
    _convert_layers(decoder, weights)
    # It stays, for `model.dtype` and `model.device`, but must not pin the mapped checkpoint.
    decoder.norm.weight.data = decoder.norm.weight.data.to(dtype, copy=True)
    for module in {model, base, decoder}:
        _guards.guard(module, decoder.norm.weight)
    for module in (*decoder.layers, decoder.norm):
        _guards.forbid_hooks(module)
    if decoder is not base:
        base.register_forward_pre_hook(_guards.text_only, with_kwargs=True)
    if hasattr(model, "lm_head"):
        model.register_forward_pre_hook(_guards.check_last_column, with_kwargs=True)

    left_alone = _left_alone(model, decoder)
    model.tilewright = Report(left_alone, weights)
    _logger.log(
        logging.WARNING if left_alone else logging.INFO,
        "Tilewright runs %d layers at %s, and left alone: %s",
        len(decoder.layers),
        back_end,
        ", ".join(left_alone) or "nothing",
    )


def _convert_embeddings(model: Any, decoder: Any, quantizes: bool) -> None:
    """The output layer is quantised to int8 at most: its errors go straight into the logits."""
    table = decoder.embed_tokens.weight
    head: Any = getattr(model, "lm_head", None)
    plain = type(head) is nn.Linear and _checks.is_stock(head, "")
    packs_head = plain and head.weight.device == table.device and head.weight.dtype is table.dtype
    tied = packs_head and head.weight.is_set_to(table)
    decoder.embed_tokens = PackedEmbedding(decoder.embed_tokens, as_int8=quantizes and tied)
    if tied:
        model.lm_head = PackedLinear(head, packed=decoder.embed_tokens.packed)
    elif packs_head:
        model.lm_head = PackedLinear(head, weights="int8" if quantizes else None)


def _convert_layers(decoder: Any, weights: Weights | None) -> None:
    config = decoder.config
    gemma = config.model_type == "gemma3_text"
    architecture = Architecture(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=decoder.layers[0].self_attn.head_dim,
        norm_offset=1.0 if gemma else 0.0,
        branch_scale=getattr(decoder.layers[0], "residual_multiplier", 1.0),
    )
    del decoder.layers[config.num_hidden_layers :]
    # One at a time, so that each layer's old weights are freed before the next is packed.
    for index in range(len(decoder.layers)):
        window = _window(config, index)
        decoder.layers[index] = FusedLayer(decoder.layers[index], architecture, window, weights)
    rope_kinds = config.layer_types if gemma else [None] * len(decoder.layers)
    decoder.forward = DecoderForward(decoder, architecture, rope_kinds[: len(decoder.layers)])


def _window(config: Any, layer: int) -> int:
    """From the configuration, which is where transformers' masks come from. 0 is none."""
    if config.model_type in ("llama", "olmoe", "granitemoe"):
        return 0
    uniform = config.model_type in ("mistral", "mixtral", "qwen3_moe")
    slides = uniform or config.layer_types[layer] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0


def _left_alone(model: nn.Module, decoder: nn.Module) -> list[str]:
    names: list[str] = []
    for name, child in model.named_children() if model is not decoder else ():
        if any(module is decoder for module in child.modules()):
            names += [f"{name}.{inner}" for inner in _left_alone(child, decoder)]
        elif any(True for _ in child.parameters()):
            names.append(name)
    return names
