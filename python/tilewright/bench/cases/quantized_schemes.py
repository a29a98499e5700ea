"""The kinds of quantised layer that are timed, each with its adapter and its peers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewright.bench.cases import quantized_peers as peers
from tilewright.bench.weights import E4M3, GGML_BYTES, Arguments, Storage
from tilewright.compat import vllm_classic as classic
from tilewright.compat import vllm_cpu


@dataclass(frozen=True)
class Operands:
    x: Tensor
    out: Tensor
    x_codes: Tensor
    x_scales: Tensor
    sizes: tuple[int, int, int]
    """m, n and k."""


Adapter = Callable[[Operands, Arguments], object]


@dataclass(frozen=True)
class Scheme:
    storage: Storage
    adapter: Adapter | None = None
    rivals: tuple[peers.Peers, ...] = (peers.dense,)
    x_dtype: torch.dtype | None = None
    """int8 or e4m3, if x is quantised."""
    x_group_size: int = 0
    quantizes_x: bool = False
    """Whether that is part of the job, as it is for the adapter and the peers."""
    is_tuned: bool = False
    """Whether to time it at many batch sizes."""


_NONE = torch.empty(0)
_UINT4B8 = classic.scalar_types.uint4b8
_F32 = torch.float32


def _gptq(bits: int) -> Adapter:
    return lambda o, w: classic.gptq_gemm(
        o.x, w["codes"], w["zeros"], w["scales"], _NONE, True, bits
    )


def _gptq_marlin(bits: int) -> Adapter:
    kind = classic.ScalarType.uint(bits, 2 ** (bits - 1))
    return lambda o, w: classic.gptq_marlin_gemm(
        o.x, w["codes"], w["scales"], _NONE, _NONE, _NONE, _NONE, kind, *o.sizes, True
    )


def _ggml(o: Operands, w: Arguments) -> object:
    return classic.ggml_mul_mat_a8(w["codes"], o.x, peers.GGML_IDS[w["code"]], o.sizes[1])


def _cutlass(o: Operands, w: Arguments) -> object:
    return classic.cutlass_scaled_mm(o.x_codes, w["codes"].T, o.x_scales, w["scales"], o.out.dtype)


def _aqlm(o: Operands, w: Arguments) -> object:
    return classic.aqlm_gemm(o.x, w["codes"], w["table"], w["scales"], o.sizes[1:2], None)


def _machete(o: Operands, w: Arguments) -> object:
    b_q = w["codes"].view(torch.int32).view(-1, o.sizes[1])
    return classic.machete_gemm(o.x, b_q, _UINT4B8, w["scales"].T, None, 128)


_ON_BOTH = {
    "w4a16 packed": Scheme(Storage("packed", "uint4", 128, has_zeros=True)),
    "w4a16 machete": Scheme(Storage("packed", "uint4", 128, scales_by_group=True), _machete),
    "w4a16 gptq": Scheme(Storage("gptq", "uint4", 128, has_zeros=True), _gptq(4)),
    "w4a16 awq": Scheme(
        Storage("awq", "uint4", 128, has_zeros=True),
        lambda o, w: classic.awq_gemm(o.x, w["codes"], w["scales"], w["zeros"], 8),
    ),
    "w4a16 marlin": Scheme(Storage("marlin", "uint4", 128), _gptq_marlin(4)),
    "w4a16 wna16": Scheme(
        Storage("wna16", "uint4", 128, has_zeros=True),
        lambda o, w: vllm_cpu.cpu_gemm_wna16(
            o.x, w["codes"], o.out, w["scales"], w["zeros"], None, None, 8, "vec"
        ),
    ),
    "w4a16 rows": Scheme(Storage("rows", "uint4", 128)),
    "w4a16 marlin_sparse": Scheme(
        Storage("marlin_sparse", "uint4", 128),
        lambda o, w: classic.gptq_marlin_24_gemm(
            o.x, w["codes"], w["table"], w["scales"], _NONE, _UINT4B8, *o.sizes
        ),
    ),
    "w4a8 packed": Scheme(
        Storage("packed", "uint4", 128, has_zeros=True),
        lambda o, w: vllm_cpu.int4_scaled_mm_cpu(o.x, w["codes"], w["zeros"], w["scales"], None),
        x_dtype=torch.int8,
        quantizes_x=True,
    ),
    "w4a8 qqq": Scheme(
        Storage("qqq", "uint4", 128, _F32),
        lambda o, w: classic.marlin_qqq_gemm(
            o.x_codes, w["codes"], o.x_scales, w["scales"], w["table"], _NONE, *o.sizes
        ),
        x_dtype=torch.int8,
    ),
    "mxfp4 packed": Scheme(Storage("packed", "e2m1", 32, torch.uint8)),
    "nvfp4 packed": Scheme(Storage("packed", "e2m1", 16, E4M3)),
    "w8a8 packed": Scheme(Storage("packed", "int8", scale_dtype=_F32), x_dtype=torch.int8),
    "w8a8 rows": Scheme(Storage("rows", "int8", scale_dtype=_F32), _cutlass, x_dtype=torch.int8),
    "w8a16 packed": Scheme(Storage("packed", "int8")),
    "w8a16 rows": Scheme(
        Storage("rows", "int8"), lambda o, w: classic.linear_w8a16(o.x, w["codes"], w["scales"].T)
    ),
    "w8a16 columns": Scheme(
        Storage("columns", "int8"),
        lambda o, w: classic.linear_w8a16(o.x, w["codes"], w["scales"], format="NN"),
    ),
    "w8a16 marlin": Scheme(Storage("marlin", "uint8", 128), _gptq_marlin(8)),
    "fp8a8 packed": Scheme(Storage("packed", "e4m3", scale_dtype=_F32), x_dtype=E4M3),
    "fp8a8 rows": Scheme(Storage("rows", "e4m3", scale_dtype=_F32), _cutlass, x_dtype=E4M3),
    "fp8a8 blocks": Scheme(Storage("rows", "e4m3", 128, _F32, 128), x_dtype=E4M3, x_group_size=128),
    "fp8a16 packed": Scheme(
        Storage("packed", "e4m3", 128, _F32, 128),
        lambda o, w: vllm_cpu.fp8_scaled_mm_cpu(
            o.x, w["codes"], w["scales"], [128, 128], None, o.out.dtype, True
        ),
    ),
    "fp8a16 marlin": Scheme(
        Storage("marlin", "e4m3"),
        lambda o, w: classic.fp8_marlin_gemm(o.x, w["codes"], w["scales"], _NONE, 8, *o.sizes),
    ),
    "w2a16 gptq": Scheme(Storage("gptq", "uint2", 128, has_zeros=True), _gptq(2)),
    "w3a16 gptq": Scheme(Storage("gptq", "uint3", 128, has_zeros=True), _gptq(3)),
    "w8a16 gptq": Scheme(Storage("gptq", "uint8", 128, has_zeros=True), _gptq(8)),
    "aqlm 1x16": Scheme(Storage("aqlm", "int8", books=1), _aqlm),
    "aqlm 2x8": Scheme(Storage("aqlm", "int8", books=2), _aqlm),
    **{f"ggml {code}": Scheme(Storage("rows", code), _ggml) for code in GGML_BYTES},
}

# The schemes that have peers of their own kind. The rest are compared with an unquantised GEMM.
_CPU_PEERS = {
    "w8a8 packed": (peers.vllm_int8, peers.int_mm),
    "w8a16 packed": (peers.int8pack,),
    "fp8a16 packed": (peers.vllm_fp8,),
    "w4a8 packed": (peers.vllm_w4a8, peers.int4pack),
    **dict.fromkeys(["w4a16 packed", "w4a16 wna16"], (peers.vllm_w4a16, peers.int4pack)),
    **{f"ggml {code}": (peers.ggml_cpu,) for code in ("q4_0", "q4_k", "q6_k", "q8_0")},
}
_GPU_PEERS = {
    **{
        f"w4a16 {format}": (peers.dense, peers.int4pack)
        for format in ("packed", "machete", "gptq", "awq", "marlin")
    },
    **dict.fromkeys(["w8a8 packed", "w8a8 rows"], (peers.dense, peers.scaled_mm, peers.int_mm)),
    **dict.fromkeys(["fp8a8 packed", "fp8a8 rows", "fp8a8 blocks"], (peers.dense, peers.scaled_mm)),
    **dict.fromkeys(
        ["w8a16 packed", "fp8a16 packed", "mxfp4 packed", "nvfp4 packed"], (peers.dense,)
    ),
}


def _int8_with_quant(o: Operands, w: Arguments) -> object:
    return vllm_cpu.int8_scaled_mm_with_quant(o.x, w["codes"], w["scales"], None, o.out.dtype, True)


def schemes(on_gpu: bool) -> dict[str, Scheme]:
    table = dict(_ON_BOTH)
    for name, rivals in (_GPU_PEERS if on_gpu else _CPU_PEERS).items():
        table[name] = replace(table[name], rivals=rivals, is_tuned=True)
    if on_gpu:
        return table
    # On a CPU these take floats, and round them to int8 for themselves.
    table["w8a8 packed"] = replace(table["w8a8 packed"], adapter=_int8_with_quant, quantizes_x=True)
    for name in (f"ggml {code}" for code in GGML_BYTES):
        table[name] = replace(table[name], x_dtype=torch.int8, x_group_size=32, quantizes_x=True)
    return table
