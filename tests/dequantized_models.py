"""Stock models with the weights that `accelerate(weights=...)` is documented to choose."""

import math

import torch
from torch import nn

import quantizers
import tiny_models

KINDS = ["int8", "fp8", "int4"]


def _rounded(weight, kind, dtype):
    channels, depth = weight.shape
    if kind != "int4":
        code = quantizers.INT8 if kind == "int8" else quantizers.E4M3
        return quantizers.dequantize(*quantizers.quantize(weight, code, (channels,)))
    scale_dtype = torch.float16 if dtype is torch.float16 else torch.bfloat16
    shape = (channels, math.ceil(depth / 32))
    parts = quantizers.quantize(weight, quantizers.UINT4, shape, True, scale_dtype, 32)
    return quantizers.dequantize(*parts, 32, depth)


def model(family, kind, dtype=torch.float32, **changes):
    """In f32, for a model that was quantised in `dtype`."""
    stock = tiny_models.model(family, **changes)
    for name, module in stock.named_modules():
        if name.endswith(".experts"):
            for stack in (module.gate_up_proj.data, module.down_proj.data):
                for matrix in stack.mT if module.is_transposed else stack:
                    matrix.copy_(_rounded(matrix.contiguous(), kind, dtype))
        elif isinstance(module, nn.Linear) and "vision" not in name and not name.endswith("_gate"):
            values = _rounded(module.weight, "int8" if name == "lm_head" else kind, dtype)
            module.weight.data.copy_(values)
    return stock
