"""Quantised linear layers, with weights that come from DRAM."""

from functools import partial

import torch
from torch.nn import functional

from tilewright import ops
from tilewright.bench.case import Builders, Case, Setup, assert_close, rotating
from tilewright.bench.cases.quantized_peers import Layer
from tilewright.bench.cases.quantized_schemes import Operands, Scheme, schemes
from tilewright.bench.weights import Arguments, copy_of, random_weight, weight_bytes

# Llama 3 8B's gate and its fused QKV, and the down projection of Qwen2.5 7B.
_SHAPES = [(4096, 14336), (4096, 6144), (18944, 3584)]
_ROWS = (1, 512)
_TUNED_ROWS = {"cpu": (1, 16, 64, 512), "cuda": (1, 16, 64, 256, 1024, 4096)}
_CHECKED_ROWS = 8


def _case(setup: Setup, scheme: Scheme, rows: int, depth: int, channels: int) -> Case:
    x, out = setup.random(rows, depth), setup.random(rows, channels)
    x_codes = torch.empty_like(x, dtype=scheme.x_dtype or torch.int8)
    x_scales = torch.empty(rows, depth // (scheme.x_group_size or depth))
    ops.quantize(x_codes, x, x_scales)
    weight = random_weight(scheme.storage, channels, depth, setup.dtype)
    copies = [copy_of(weight) for _ in range(setup.copy_count(weight_bytes(weight)))]

    def multiply(each: Arguments) -> None:
        if scheme.x_dtype is None:
            return ops.quantized_linear(out, x, **each)
        if scheme.quantizes_x:
            ops.quantize(x_codes, x, x_scales)
        return ops.quantized_linear(out, x_codes, **each, x_scales=x_scales)

    ours = {"ops": rotating(multiply, copies)}
    if scheme.adapter is not None:
        operands = Operands(x, out, x_codes, x_scales, (rows, channels, depth))
        ours["adapter"] = rotating(partial(scheme.adapter, operands), copies)
    layer = Layer(setup, x, channels, weight)
    peers = {name: call for group in scheme.rivals for name, call in group(layer).items()}

    def check() -> None:
        sample = slice(None, None, -(-rows // _CHECKED_ROWS))
        matrix, inputs = x.new_empty(channels, depth, dtype=torch.float32), x[sample].float()
        ops.dequantize_weight(matrix, **weight)
        if scheme.x_dtype is not None:
            ops.dequantize(inputs, x_codes[sample], x_scales[sample])
        expected = functional.linear(inputs, matrix)
        for call in ours.values():
            out.fill_(torch.nan)
            result = call()
            assert_close((result if isinstance(result, torch.Tensor) else out)[sample], expected)

    # The compute probe multiplies floats, so it is no ceiling for 8-bit products.
    operations = 2 * rows * channels * depth if scheme.x_dtype is None else 0
    return Case(ours, peers, check, weight_bytes(weight), operations)


def cases(setup: Setup) -> Builders:
    return {
        f"{name} {depth}x{channels} M={rows}": partial(_case, setup, scheme, rows, depth, channels)
        for name, scheme in schemes(setup.on_gpu).items()
        for depth, channels in _SHAPES
        for rows in (_TUNED_ROWS[setup.device] if scheme.is_tuned else _ROWS)
    }
