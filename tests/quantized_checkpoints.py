"""Tiny quantised checkpoints, each with a transformers model that holds its exact weights."""

import re

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn

import quantizers
import tiny_models
import weight_layouts as layouts

E4M3 = torch.float8_e4m3fn
_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
_LINEAR_WEIGHT = re.compile(r"(_proj|\.w[123])\.weight$")
_STATIC_INPUT = {
    "input_scale": torch.tensor([0.0625]),
    "input_zero_point": torch.tensor([-9]).char(),
}


def save(folder, family, scheme):
    """`scheme` is a configuration, and a function from a weight to its tensors and their value."""
    config, compress = scheme
    shape = _SHAPE | tiny_models.every_route(family)
    shape |= {"moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    tensors = load_file(tiny_models.save(folder, family, **shape) / "model.safetensors")
    stored, values = dict(tensors), dict(tensors)
    for name in filter(_LINEAR_WEIGHT.search, sorted(tensors)):
        parts, values[name] = compress(stored.pop(name))
        stored |= {name.removesuffix("weight") + key: each for key, each in parts.items()}

    def write(tensors):
        copies = {name: each.contiguous().clone() for name, each in tensors.items()}
        (folder / "model.safetensors").unlink()  # The reference has the old file mapped.
        save_file(copies, folder / "model.safetensors")

    write(values)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    write(stored)
    tiny_models.mark_quantized(folder, config)
    return reference


def _integers(weight, bits, size, zeros=None):
    """Codes, f16 scales and the values that they stand for."""
    groups, middle = weight.unflatten(1, (-1, size)), 2 ** (bits - 1)
    zeros = middle if zeros is None else zeros.unsqueeze(2)
    scales = (groups.abs().amax(2, keepdim=True) / (middle - 1)).half()
    codes = ((groups / scales).round() + zeros).clamp(0, 2**bits - 1)
    return codes.flatten(1).byte(), scales.squeeze(2), ((codes - zeros) * scales).flatten(1)


def gptq(bits, group_size, desc_act=False):
    def compress(weight):
        size = weight.shape[1] if group_size < 0 else group_size
        codes, scales, values = _integers(weight, bits, size)
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
        return {
            "qweight": layouts.pack_codes("gptq", codes, bits),
            "qzeros": layouts.pack_zeros("gptq", zeros, bits),
            "scales": scales.T,
            "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // size,
        }, values

    options = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": True}
    return {"quant_method": "gptq", **options}, compress


def awq(group_size):
    def compress(weight):
        zeros = torch.randint(6, 10, (len(weight), weight.shape[1] // group_size))
        codes, scales, values = _integers(weight, 4, group_size, zeros)
        return {
            "qweight": layouts.pack_codes("awq", codes, 4),
            "qzeros": layouts.pack_zeros("awq", zeros, 4),
            "scales": scales.T,
        }, values

    options = {"bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return {"quant_method": "awq", **options}, compress


def fp8(block=None):
    """Scales are powers of two, so that vLLM loses nothing when it gives q, k and v the largest."""

    def compress(weight):
        tall, wide = block or weight.shape
        scales = 2.0 ** torch.randint(-7, -4, (len(weight) // tall, weight.shape[1] // wide))
        each = scales.repeat_interleave(tall, 0).repeat_interleave(wide, 1)
        codes = (weight / each).to(E4M3)
        stored = {"weight_scale_inv": scales} if block else {"weight_scale": scales.squeeze()}
        return stored | {"weight": codes}, codes.float() * each

    options = {"weight_block_size": block} if block else {}
    options["ignored_layers"] = [f"model.layers.{index}.mlp.gate" for index in range(2)]
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **options}, compress


def compressed(format, inputs=None, **options):
    """By compressed-tensors' own quantiser and packer."""
    args = QuantizationArgs(**options)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=inputs)
    # One for all layers, because vLLM fuses some.
    factor = generate_gparam(*torch.tensor([-1.0, 1.0])) if format.startswith("nvfp4") else None

    def compress(weight):
        groups = weight.view(len(weight), -1, args.group_size or weight.shape[1])
        groups = weight.view(1, -1) if args.strategy == "tensor" else groups
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args, factor)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        state |= {} if factor is None else {"weight_global_scale": factor}
        stored = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
        if inputs and not inputs["dynamic"]:
            names = ["input_scale"] if inputs["symmetric"] else list(_STATIC_INPUT)
            stored |= {name: _STATIC_INPUT[name] for name in names}
        return stored, fake_quantize(weight, scales, zeros, args, global_scale=factor)

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"format": format, "config_groups": groups, "ignore": ["lm_head", r"re:.*\.gate$"]}
    return {"quant_method": "compressed-tensors", **config}, compress


def w8a8(strategy, dynamic, symmetric):
    inputs = {"dynamic": dynamic, "symmetric": symmetric}
    inputs |= {"num_bits": 8, "strategy": "token" if dynamic else "tensor"}
    return compressed("int-quantized", inputs, num_bits=8, strategy=strategy)


def round_inputs(model, dynamic, symmetric):
    """Makes `model` quantise its activations as `w8a8` says."""

    def rounded(_, inputs):
        (x,) = inputs
        if dynamic:
            parts = quantizers.quantize(x, torch.int8, (x.shape[:-1].numel(),), not symmetric)
        else:
            scale, zero = _STATIC_INPUT.values()
            grid = (scale, None if symmetric else zero)
            parts = (quantizers.codes_of(x, torch.int8, *grid), *grid)
        return quantizers.dequantize(*parts).float()

    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(rounded)
        elif hasattr(module, "_apply_gate"):  # Experts.
            module.register_forward_pre_hook(lambda _, given: (rounded(_, given[:1]), *given[1:]))
            module._apply_gate = lambda x, gate=module._apply_gate: rounded(None, [gate(x)])
