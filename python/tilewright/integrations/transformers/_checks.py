"""Decides, before anything is changed, whether the kernels compute what a model does."""

from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from tilewright import ops, runtime
from tilewright.integrations.transformers._mxfp4 import Mxfp4Experts

_DECODERS = {
    "llama": "LlamaModel",
    "mistral": "MistralModel",
    "qwen2": "Qwen2Model",
    "qwen3": "Qwen3Model",
    "gemma3_text": "Gemma3TextModel",
    "mixtral": "MixtralModel",
    "qwen2_moe": "Qwen2MoeModel",
    "qwen3_moe": "Qwen3MoeModel",
    "gpt_oss": "GptOssModel",
    "olmoe": "OlmoeModel",
    "granitemoe": "GraniteMoeModel",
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
ACTIVATION_OF_CLASS = {type(ACT2FN[name]): kernel for name, kernel in _ACTIVATIONS.items()}

_IMPLEMENTATIONS = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "grouped_mm", "batched_mm"),
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_config(config: Any) -> None:
    """Raise `ValueError` unless a model with this configuration can be accelerated."""
    text = config.get_text_config()
    if config.model_type not in (*_DECODERS, "gemma3"):
        raise ValueError(
            "Tilewright runs Llama, Mistral, Qwen2, Qwen3, Gemma 3, Mixtral, Qwen2-MoE, Qwen3-MoE, "
            f"gpt-oss, OLMoE and Granite-MoE models, got model type {config.model_type!r}"
        )
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(
            "Tilewright runs quantised checkpoints only in vLLM, and gpt-oss's through "
            "`tilewright.from_pretrained`; "
            "here it can quantise an unquantised one, with the `weights` option"
        )
    if getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True):
        raise ValueError("Tilewright runs causal models only, got one with bidirectional attention")
    activation = getattr(text, "hidden_activation", None) or text.hidden_act
    if activation not in _ACTIVATIONS:
        raise ValueError(f"Tilewright has no kernel for the activation {activation!r}")
    if getattr(text, "clip_qkv", None) is not None:
        raise ValueError(f"Tilewright has no kernel for `clip_qkv`, got {text.clip_qkv}")
    if text.num_hidden_layers < 1:
        raise ValueError(f"a model needs at least one layer, got {text.num_hidden_layers}")
    if text.num_key_value_heads < 1 or text.num_attention_heads % text.num_key_value_heads:
        raise ValueError(
            f"{text.num_attention_heads} heads cannot share {text.num_key_value_heads} key heads"
        )


def check_decoder(decoder: Any, quantizes: bool) -> None:
    package, name = type(decoder).__module__, type(decoder).__name__
    if name not in _DECODERS.values() or not package.startswith("transformers.models."):
        raise ValueError(
            f"accelerate needs transformers' own decoder, got {name}; merge any adapters first"
        )
    for option, known in _IMPLEMENTATIONS.items():
        if (chosen := getattr(decoder.config, f"_{option}")) not in known:
            raise ValueError(f"accelerate cannot stand in for {chosen!r}; leave `{option}` unset")
    for name, module in decoder.named_modules():
        if not (is_stock(module, package) or isinstance(module, Mxfp4Experts)):
            raise ValueError(
                f"accelerate cannot stand in for {f'`{name}`' if name else 'the decoder'}, a "
                f"{type(module).__name__} that is replaced, patched, hooked or quantised; "
                "merge any adapters and remove hooks first"
            )
    dtype, device = decoder.embed_tokens.weight.dtype, decoder.embed_tokens.weight.device
    kept_wide = decoder._keep_in_fp32_modules or ()
    for name, parameter in decoder.named_parameters():
        reachable = parameter.device == device and device.type in ("cpu", "cuda")
        wide = parameter.dtype is torch.float32 and name.split(".")[-2] in kept_wide
        if not reachable or not (parameter.dtype is dtype or wide) or dtype not in _DTYPES:
            raise ValueError(
                "accelerate needs all weights on the CPU or one GPU, in one of bfloat16, float16 "
                f"and float32, got `{name}` in {parameter.dtype} on {parameter.device}"
            )
    if device.type == "cuda" and (obstacle := runtime.cuda_obstacle()):
        raise ValueError(f"cannot run on {device}: {obstacle}")
    has_experts = any(hasattr(module, "experts") for module in decoder.modules())
    if device.type == "cuda" and dtype is torch.float32 and (quantizes or has_experts):
        what = "experts" if has_experts else "quantised weights"
        raise ValueError(f"{what} on a GPU need a bfloat16 or float16 model, got float32")
    _check_widths(decoder)


def is_stock(module: nn.Module, package: str) -> bool:
    """Whether `module` does what its class's source says, so that ours can stand in for it."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves hooks of its own behind once it has recorded hidden states.
    hooked = any(not _is_from(hook, "transformers.") for hook in hooks)
    patched = "forward" in vars(module) or not _is_from(module.forward, "transformers.", "torch.")
    known = type(module) in (nn.Linear, nn.Embedding, nn.ModuleList, *ACTIVATION_OF_CLASS)
    plain = all(type(each) is nn.Parameter for each in module.parameters(recurse=False))
    return (known or type(module).__module__ == package) and plain and not hooked and not patched


def _is_from(function: object, *packages: str) -> bool:
    return str(getattr(function, "__module__", "")).startswith(packages)


def _check_widths(decoder: Any) -> None:
    """Pruning leaves layers of different widths, but ours share the buffers of attention."""
    config, head_size = decoder.config, decoder.layers[0].self_attn.head_dim
    expected = {
        "q_proj": config.num_attention_heads * head_size,
        "k_proj": config.num_key_value_heads * head_size,
    }
    for name, module in decoder.named_modules():
        width = expected.get(name.rpartition(".")[2])
        if width is not None and len(module.weight) != width:
            raise ValueError(
                f"`{name}` must have {width} outputs, as its configuration says, "
                f"got {len(module.weight)}"
            )
