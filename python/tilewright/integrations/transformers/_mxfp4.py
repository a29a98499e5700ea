"""Loads gpt-oss with its experts still in MXFP4, which transformers would widen to 16 bits."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tilewright.integrations.experts import Stack
from tilewright.integrations.matrices import Codes

_BLOCK = 32  # The inputs that share an exponent.


def is_mxfp4(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    return method == "mxfp4" and config.model_type == "gpt_oss"


class Mxfp4Experts(nn.Module):
    """Stands in for `GptOssExperts`, with the checkpoint's names and shapes. It only holds them."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.alpha, self.limit = experts.alpha, experts.limit
        for name in ("gate_up_proj", "down_proj"):
            count, inputs, channels = getattr(experts, name).shape
            shape = (count, channels, inputs // _BLOCK)
            blocks = torch.empty((*shape, _BLOCK // 2), dtype=torch.uint8)
            self.register_buffer(f"{name}_blocks", blocks)
            self.register_buffer(f"{name}_scales", torch.empty(shape, dtype=torch.uint8))
            self.register_parameter(f"{name}_bias", getattr(experts, f"{name}_bias"))

    def stack(self, name: str) -> Stack:
        parts: list[Tensor] = [getattr(self, f"{name}_{p}") for p in ("blocks", "scales", "bias")]
        blocks, scales, bias = parts
        codes = Codes(blocks.flatten(2), scales, code="e2m1", group_size=_BLOCK)
        return Stack.from_codes(codes, bias)


def model_class() -> Any:
    """Its instances are built with `Mxfp4Experts`, and are then of the stock class."""
    stock = transformers.GptOssForCausalLM

    def build(model: Any, config: Any) -> None:
        model.__class__ = stock
        stock.__init__(model, config)
        for layer in model.model.layers:
            layer.mlp.experts = Mxfp4Experts(layer.mlp.experts)

    return type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
