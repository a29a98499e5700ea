"""A tiny gpt-oss checkpoint in the published format, whose experts are MXFP4."""

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models


def save(folder, **changes):
    """Returns the model in f32, as transformers itself dequantises it."""
    changes |= {"hidden_size": 64, "intermediate_size": 96}
    tiny_models.save(folder, "gpt_oss", torch.bfloat16, **changes)
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, channels = tensors.pop(name).shape
        shape = (experts, channels, inputs // 32)
        # Large enough for some gates to pass their limit.
        exponents = (123, 126) if name.endswith("up_proj") else (119, 122)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(*exponents, shape, dtype=torch.uint8)
    save_file(tensors, path)
    tiny_models.mark_quantized(folder, {"quant_method": "mxfp4"})
    widened = transformers.Mxfp4Config(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=widened, dtype=torch.float32).float()
