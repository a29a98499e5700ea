"""What quantised linear layers are compared with. Each peer has random weights of its own."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops, runtime
from tilewright.bench import ggml
from tilewright.bench.case import Call, Setup, assert_close, rotating
from tilewright.bench.weights import E4M3, Arguments, random_bytes, random_codes, random_scales
from tilewright.compat import vllm_cpu
from tilewright.compat.vllm_classic._gguf import GGML_CODES

GGML_IDS = {code: type_id for type_id, code in GGML_CODES.items()}
_GROUP = 128
_MOST_INT4PACK_ROWS = 64  # It is a kernel for decoding, and takes seconds at a prefill's sizes.


@dataclass(frozen=True)
class Layer:
    setup: Setup
    x: Tensor
    channels: int
    weight: Arguments
    """Ours."""

    @property
    def depth(self) -> int:
        return self.x.shape[1]

    def copies(self, *tensors: Tensor) -> list[list[Tensor]]:
        count = self.setup.copy_count(sum(each.nbytes for each in tensors))
        return [[each.clone() for each in tensors] for _ in range(count)]

    def rotating(self, function: Callable[..., object], *tensors: Tensor) -> Call:
        return rotating(lambda copy: function(*copy), self.copies(*tensors))

    def codes(self, dtype: torch.dtype) -> Tensor:
        code = "e4m3" if dtype is E4M3 else "int8"
        return random_codes(self.channels, self.depth, code).view(dtype)


Peers = Callable[[Layer], dict[str, Call]]


def dense(layer: Layer) -> dict[str, Call]:
    """The GEMM that an unquantised model runs."""
    x, name = layer.x, {torch.bfloat16: "bf16", torch.float16: "f16"}.get(layer.x.dtype, "f32")
    weight = layer.setup.random(128, layer.depth, scale=0.02).repeat(layer.channels // 128, 1)
    plain = layer.rotating(lambda each: functional.linear(x, each), weight)
    if layer.setup.on_gpu:
        return {f"cuBLAS {name}": plain}
    packed, out = vllm_cpu.convert_weight_packed(weight), x.new_empty(len(x), layer.channels)
    ours = layer.rotating(lambda each: ops.linear(out, x, each, layout="packed"), packed)
    return {f"torch {name}": plain, f"our {name}": ours}


def scaled_mm(layer: Layer) -> dict[str, Call]:
    """On a GPU, with x already in e4m3."""
    x, dtype, one = layer.x.to(E4M3), layer.x.dtype, torch.ones(())
    scales = {"per tensor": (one, one)}
    if dtype is torch.bfloat16:
        scales["per row"] = (torch.ones(len(x), 1), torch.ones(1, layer.channels))

    def peer(pair: tuple[Tensor, Tensor]) -> Call:
        return layer.rotating(
            lambda each: torch._scaled_mm(x, each.T, *pair, out_dtype=dtype), layer.codes(E4M3)
        )

    return {f"_scaled_mm {name}": peer(pair) for name, pair in scales.items()}


def int_mm(layer: Layer) -> dict[str, Call]:
    """Only the integer product: it neither quantises x nor scales the result."""
    x = (layer.x * 24).to(torch.int8)
    if layer.setup.on_gpu and len(x) <= 16:
        return {}
    return {
        "_int_mm": layer.rotating(lambda each: torch._int_mm(x, each.T), layer.codes(torch.int8))
    }


def int8pack(layer: Layer) -> dict[str, Call]:
    x, scales = layer.x, random_scales((layer.channels,), layer.x.dtype)
    multiply = torch.ops.aten._weight_int8pack_mm
    return {
        "torch int8pack": layer.rotating(
            lambda each: multiply(x, each, scales), layer.codes(torch.int8)
        )
    }


def int4pack(layer: Layer) -> dict[str, Call]:
    x, aten = layer.x, torch.ops.aten
    if len(x) > _MOST_INT4PACK_ROWS or (layer.setup.on_gpu and x.dtype is not torch.bfloat16):
        return {}
    codes = random_bytes(layer.channels, layer.depth // 2)
    multiply = aten._weight_int4pack_mm_for_cpu
    if layer.setup.on_gpu:
        codes, multiply = aten._convert_weight_to_int4pack(codes, 8), aten._weight_int4pack_mm
    factors = random_scales((layer.depth // _GROUP, layer.channels, 2), x.dtype)
    return {
        "torch int4pack": layer.rotating(lambda w, s: multiply(x, w, _GROUP, s), codes, factors)
    }


def vllm_int8(layer: Layer) -> dict[str, Call]:
    x, vllm = layer.x, layer.setup.vllm
    if vllm is None:
        return {}
    weight, scales = layer.codes(torch.int8), random_scales((layer.channels,), torch.float32)
    codes, x_scales = torch.empty_like(x, dtype=torch.int8), torch.empty(len(x), 1)
    out = x.new_empty(len(x), layer.channels)
    handles = [
        torch.tensor(
            vllm.create_onednn_scaled_mm_handler(weight.T, scales, x.dtype, True, False, 32)
        )
        for _ in range(layer.setup.copy_count(weight.nbytes))
    ]
    for handle in handles:
        weakref.finalize(handle, vllm.release_dnnl_matmul_handler, int(handle))

    def by_handle(handle: Tensor) -> None:
        vllm.dynamic_scaled_int8_quant(codes, x, x_scales, None)
        vllm.onednn_scaled_mm(out, codes, x_scales, None, None, None, handle)

    peers = {"vLLM oneDNN": rotating(by_handle, handles)}
    if layer.setup.has_packed_vllm_ops:
        peers["vLLM packed"] = layer.rotating(
            lambda each: vllm.int8_scaled_mm_with_quant(x, each, scales, None, x.dtype, True),
            vllm.convert_weight_packed(weight),
        )
    return peers


def vllm_fp8(layer: Layer) -> dict[str, Call]:
    x, vllm, scales = layer.x, layer.setup.vllm, layer.weight["scales"]
    if not layer.setup.has_packed_vllm_ops:
        return {}
    return {
        "vLLM fp8": layer.rotating(
            lambda each: vllm.fp8_scaled_mm_cpu(x, each, scales, [128, 128], None, x.dtype, True),
            vllm.convert_weight_packed(layer.codes(E4M3)),
        )
    }


def _four_bit_tensors(layer: Layer, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes in `rows` rows of words, then the zeros and the scales."""
    groups, channels = layer.depth // _GROUP, layer.channels
    return (
        random_bytes(rows, channels * layer.depth // 2 // rows).view(torch.int32),
        random_bytes(groups, channels // 2).view(torch.int32),
        random_scales((groups, channels), layer.x.dtype),
    )


def vllm_w4a8(layer: Layer) -> dict[str, Call]:
    x, vllm = layer.x, layer.setup.vllm
    if not layer.setup.has_packed_vllm_ops:
        return {}
    packed = vllm.convert_weight_packed_scale_zp(*_four_bit_tensors(layer, layer.depth), 0)
    return {
        "vLLM W4A8": layer.rotating(lambda *each: vllm.int4_scaled_mm_cpu(x, *each, None), *packed)
    }


def vllm_w4a16(layer: Layer) -> dict[str, Call]:
    x, vllm = layer.x, layer.setup.vllm
    if x.dtype is torch.float32 or not hasattr(vllm, "cpu_gemm_wna16"):
        return {}
    out = x.new_empty(len(x), layer.channels)
    # Some releases have no `g_idx` before the bias.
    absent = [None] * (len(vllm.cpu_gemm_wna16.default._schema.arguments) - 7)
    hint = "amx" if runtime.active_isa() == "amx" and x.dtype is torch.bfloat16 else "vec"

    def multiply(codes: Tensor, zeros: Tensor, scales: Tensor) -> None:
        vllm.cpu_gemm_wna16(x, codes, out, scales, zeros, *absent, 8, hint)

    return {"vLLM W4A16": layer.rotating(multiply, *_four_bit_tensors(layer, layer.channels // 16))}


def ggml_cpu(layer: Layer) -> dict[str, Call]:
    if (library := ggml.load()) is None:
        return {}
    blocks, code = layer.weight["codes"], layer.weight["code"]
    count = layer.setup.copy_count(blocks.nbytes)
    products = [ggml.Product(library, layer.x, blocks, GGML_IDS[code]) for _ in range(count)]
    products[0].run()  # ctypes checks nothing, so make sure that this is the same job.
    first = torch.empty(64, layer.depth)
    ops.dequantize_weight(first, blocks[:64], code=code)
    assert_close(products[0].result()[:, :64], functional.linear(layer.x.float(), first), 0.05)
    return {"ggml": rotating(ggml.Product.run, products)}
