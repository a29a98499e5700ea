"""Puts vLLM's linear layers, norms and activations on our kernels, whatever model holds them.

Attention and the usual rotary need nothing here: they call `torch.ops._C`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import activation, layernorm, utils, vocab_parallel_embedding
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding

from tilewright import ops
from tilewright.integrations.matrices import FloatMatrix, Matrix

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_vllm_dispatch = utils.dispatch_cpu_unquantized_gemm


class PackedProduct:
    """A layer's `cpu_linear`. vLLM's own would hide the weight behind a handle and two calls."""

    __slots__ = ("matrix",)

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    def __call__(self, x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        return self.matrix.product(x, bias)


def _pack_layer(layer: Any, remove_weight: bool) -> None:
    weight = layer.weight
    if weight.is_meta or weight.ndim != 2 or weight.dtype not in _FLOATS:
        _vllm_dispatch(layer, remove_weight)
        return
    layer.cpu_linear = PackedProduct(FloatMatrix(weight))
    if remove_weight:
        layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _activate(x: Tensor, name: ops.Activation, gate: ops.Gate = "none", **options: float) -> Tensor:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // (1 if gate == "none" else 2)))
    ops.activate(out, _dense(x), name, gate, **options)
    return out


def gate_activation(module: Any) -> ops.Activation:
    """The function of a `SiluAndMul` or a `GeluAndMul`."""
    if isinstance(module, activation.SiluAndMul):
        return "silu"
    return "gelu_tanh" if module.approximate == "tanh" else "gelu"


def _normalize(module: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight = module.weight if getattr(module, "has_weight", True) else None
    mixed = any(each is not None and each.dtype is not x.dtype for each in (weight, residual))
    if mixed or getattr(module, "variance_size_override", None) is not None:
        return module.forward_native(x, residual)
    # New tensors, because models may still hold the old ones.
    out = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    ops.rms_norm(
        out,
        _dense(x),
        weight,
        module.variance_epsilon,
        weight_offset=float(isinstance(module, layernorm.GemmaRMSNorm)),
        residual=None if residual is None else _dense(residual),
        residual_out=total,
    )
    return out if residual is None else (out, total)


def _rotate(
    module: Any, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    cos_sin, interleaved = module._match_cos_sin_cache_dtype(query), not module.is_neox_style
    ops.rotary(query, key, positions, cos_sin, interleaved=interleaved, position_offsets=offsets)
    return query, key


_FORWARDS: dict[Any, Callable[..., Any]] = {
    DeepseekScalingRotaryEmbedding: _rotate,
    layernorm.RMSNorm: _normalize,
    layernorm.GemmaRMSNorm: _normalize,
    activation.SiluAndMul: lambda module, x: _activate(x, gate_activation(module), "halves"),
    activation.GeluAndMul: lambda module, x: _activate(x, gate_activation(module), "halves"),
    activation.SwigluOAIAndMul: lambda module, x: _activate(
        x, "swiglu_oai", "interleaved", alpha=module.alpha, limit=module.limit
    ),
    activation.GELU: lambda _, x: _activate(x, "gelu"),
    activation.GELUTanh: lambda _, x: _activate(x, "gelu_tanh"),
    activation.NewGELU: lambda _, x: _activate(x, "gelu_tanh"),
    activation.FastGELU: lambda _, x: _activate(x, "gelu_tanh"),
    activation.QuickGELU: lambda _, x: _activate(x, "gelu_quick"),
}


def _take_over(kind: Any, forward: Callable[..., Any]) -> None:
    def forward_cpu(module: Any, *args: Any, **kwargs: Any) -> Any:
        if type(module).forward_native is not kind.forward_native:  # A subclass with other maths.
            return module.forward_native(*args, **kwargs)
        return forward(module, *args, **kwargs)

    kind.forward_cpu = forward_cpu


def install() -> None:
    """Changes the classes themselves: `register_oot` would miss the subclasses that models use."""
    utils.dispatch_cpu_unquantized_gemm = _pack_layer
    vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _pack_layer
    for kind, forward in _FORWARDS.items():
        _take_over(kind, forward)
