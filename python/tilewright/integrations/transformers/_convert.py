"""Checks that a transformers model is one we know, and then swaps its parts."""

import logging
from functools import partial
from typing import Any

import torch
from torch import nn

from tilewright import ops, runtime
from tilewright.integrations.transformers._decoder import PADDING_MASK, DecoderForward
from tilewright.integrations.transformers._layer import Architecture, FusedLayer
from tilewright.integrations.transformers._modules import (
    InferenceOnly,
    PackedEmbedding,
    PackedLinear,
    refuse,
)

_logger = logging.getLogger("tilewright")

_DECODERS = {
    "llama": "LlamaModel",
    "mistral": "MistralModel",
    "qwen2": "Qwen2Model",
    "qwen3": "Qwen3Model",
    "gemma3_text": "Gemma3TextModel",
}
_ACTIVATIONS: dict[str, ops.Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "gelu_quick",
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# transformers starts on these, or writes files, before it reaches a module that could object.
_REFUSED_METHODS = {
    "save_pretrained": "be saved",
    "push_to_hub": "be saved",
    "resize_token_embeddings": "change its vocabulary",
    "gradient_checkpointing_enable": "be trained",
}


class Report(InferenceOnly):
    """`model.tilewright`. As the first child, it objects before any other module is changed."""

    def __init__(self, dtype: torch.dtype, left_alone: list[str]) -> None:
        super().__init__(dtype)
        self.left_alone = left_alone
        """The modules with weights that still run in PyTorch."""

    def extra_repr(self) -> str:
        return f"left_alone={self.left_alone}"


def check_config(config: Any) -> None:
    """Raise `ValueError` unless a model with this configuration can be accelerated."""
    text = config.get_text_config()
    if config.model_type not in (*_DECODERS, "gemma3"):
        raise ValueError(
            "Tilewright runs Llama, Mistral, Qwen2, Qwen3 and Gemma 3 models, "
            f"got model type {config.model_type!r}"
        )
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError("Tilewright does not run quantised checkpoints")
    if getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True):
        raise ValueError("Tilewright runs causal models only, got one with bidirectional attention")
    if _activation_name(text) not in _ACTIVATIONS:
        raise ValueError(f"Tilewright has no kernel for the activation {_activation_name(text)!r}")


def convert(model: Any) -> None:
    if isinstance(getattr(model, "tilewright", None), Report):
        return
    if not hasattr(model, "base_model") or not hasattr(model, "config"):
        raise TypeError(f"accelerate takes a transformers model, got {type(model).__name__}")
    check_config(model.config)
    decoder = getattr(model.base_model, "language_model", model.base_model)
    dtype = _check_decoder(decoder)
    isa = runtime.active_isa()

    model.eval()
    _convert_embeddings(model, decoder)
    _convert_layers(decoder)
    if decoder is not model.base_model:
        model.base_model.register_forward_pre_hook(_text_only, with_kwargs=True)
    for name, action in _REFUSED_METHODS.items():
        setattr(model, name, partial(_refuse_call, action))
    model.requires_grad_(False)

    left_alone = _left_alone(model, decoder)
    children = dict(model.named_children())
    model._modules.clear()
    model._modules.update(tilewright=Report(dtype, left_alone), **children)
    _logger.log(
        logging.WARNING if left_alone else logging.INFO,
        "Tilewright runs %d layers at %s, and left alone: %s",
        len(decoder.layers),
        isa,
        ", ".join(left_alone) or "nothing",
    )


def _activation_name(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _is_stock(module: nn.Module, package: str) -> bool:
    """Whether `module` does what its class's source says, so that ours can stand in for it."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves hooks of its own behind once it has recorded hidden states.
    hooked = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    known = type(module) in (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
    known |= type(module).__module__ in (package, "transformers.activations")
    plain = all(type(each) is nn.Parameter for each in module.parameters(recurse=False))
    return known and plain and not hooked and "forward" not in vars(module)


def _check_decoder(decoder: Any) -> torch.dtype:
    package, name = type(decoder).__module__, type(decoder).__name__
    if name not in _DECODERS.values() or not package.startswith("transformers.models."):
        raise ValueError(
            f"accelerate needs transformers' own decoder, got {name}; merge any adapters first"
        )
    for name, module in decoder.named_modules():
        if not _is_stock(module, package):
            raise ValueError(
                f"accelerate cannot stand in for `{name}`, a {type(module).__name__} that is "
                "wrapped, hooked or quantised; merge any adapters and remove hooks first"
            )
    dtype: torch.dtype = decoder.norm.weight.dtype
    for name, parameter in decoder.named_parameters():
        if not parameter.is_cpu or parameter.dtype is not dtype or dtype not in _DTYPES:
            raise ValueError(
                "accelerate needs all weights on the CPU in one of bfloat16, float16 and float32, "
                f"got `{name}` in {parameter.dtype} on {parameter.device}"
            )
    return dtype


def _convert_embeddings(model: Any, decoder: Any) -> None:
    table = decoder.embed_tokens.weight
    decoder.embed_tokens = PackedEmbedding(decoder.embed_tokens)
    head = getattr(model, "lm_head", None)
    if type(head) is nn.Linear and _is_stock(head, "") and head.weight.dtype is table.dtype:
        tied = head.weight.is_set_to(table)
        model.lm_head = PackedLinear(head, packed=decoder.embed_tokens.packed if tied else None)


def _convert_layers(decoder: Any) -> None:
    config = decoder.config
    gemma = config.model_type == "gemma3_text"
    architecture = Architecture(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=decoder.layers[0].self_attn.head_dim,
        intermediate_size=config.intermediate_size,
        activation=_ACTIVATIONS[_activation_name(config)],
        eps=config.rms_norm_eps,
        norm_offset=1.0 if gemma else 0.0,
    )
    shared_window = config.sliding_window if config.model_type == "mistral" else None
    del decoder.layers[config.num_hidden_layers :]
    # One at a time, so that each layer's old weights are freed before the next is packed.
    for index in range(len(decoder.layers)):
        window = getattr(decoder.layers[index].self_attn, "sliding_window", shared_window)
        decoder.layers[index] = FusedLayer(decoder.layers[index], architecture, window or 0)
    rope_kinds = config.layer_types if gemma else [None] * len(decoder.layers)
    decoder.forward = DecoderForward(decoder, architecture, rope_kinds[: len(decoder.layers)])
    # It stays, for `model.dtype` and `model.device`, but must not pin the mapped checkpoint.
    decoder.norm.weight.data = decoder.norm.weight.data.clone()


def _left_alone(model: nn.Module, decoder: nn.Module) -> list[str]:
    names: list[str] = []
    for name, child in model.named_children() if model is not decoder else ():
        if any(module is decoder for module in child.modules()):
            names += [f"{name}.{inner}" for inner in _left_alone(child, decoder)]
        elif any(True for _ in child.parameters()):
            names.append(name)
    return names


def _refuse_call(action: str, *_: Any, **__: Any) -> None:
    refuse(action)


def _text_only(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Hooks the model that puts Gemma 3's vision tower in front of its decoder."""
    types = kwargs.get("token_type_ids")
    images = kwargs.get("pixel_values") is not None or kwargs.get("mm_encoder_outputs")
    if images or len(args) > 1 or (types is not None and types.any()):
        raise ValueError("an accelerated Gemma 3 takes text only, not images")
    return args, {**kwargs, "attention_mask": {PADDING_MASK: kwargs.get("attention_mask")}}
