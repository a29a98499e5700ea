"""Random quantised weights. Almost any bytes are valid codes, so they need no packer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright import ops

E4M3 = torch.float8_e4m3fn
_BITS = {"int8": 8, "e4m3": 8, "e2m1": 4, "uint2": 2, "uint3": 3, "uint4": 4, "uint8": 8}

# What 256 weights take.
GGML_BYTES: dict[ops.WeightCode, int] = {
    **{"q4_0": 144, "q4_1": 160, "q5_0": 176, "q5_1": 192, "q8_0": 272},
    **{"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210},
    **{"iq1_s": 50, "iq1_m": 56, "iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82},
    **{"iq3_xxs": 98, "iq3_s": 110, "iq4_nl": 144, "iq4_xs": 136},
}

Arguments = dict[str, Any]
"""The keyword arguments that describe a weight to the ops."""


@dataclass(frozen=True)
class Storage:
    format: ops.WeightFormat
    code: ops.WeightCode
    group_size: int = 0
    scale_dtype: torch.dtype | None = None
    """None is the dtype of the model."""
    channels_per_scale: int = 0
    has_zeros: bool = False
    scales_by_group: bool = False
    """Whether the scales of `packed` are the transpose of `[groups, n]`, and not in tiles."""
    books: int = 0
    """Of AQLM."""


def random_bytes(*shape: int) -> Tensor:
    words = torch.randint(-(2**31), 2**31, (torch.Size(shape).numel() // 4 + 1,), dtype=torch.int32)
    return words.view(torch.uint8)[: torch.Size(shape).numel()].view(shape)


def random_codes(rows: int, width: int, code: str) -> Tensor:
    """Bytes. Those of e4m3 are spread like a checkpoint's, with few subnormals and no NaN."""
    if code != "e4m3":
        return random_bytes(rows, width)
    normal = (80 * torch.randn(256)).clamp(-448, 448).to(E4M3).view(torch.uint8)
    return normal[random_bytes(min(rows, 64), width).int()].repeat(-(-rows // 64), 1)[:rows]


def random_scales(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if dtype is torch.uint8:
        return torch.randint(118, 122, shape, dtype=dtype)
    return ((torch.rand(shape) + 1) * (1 if dtype is E4M3 else 2**-9)).to(dtype)


def _ggml_weight(code: ops.WeightCode, channels: int, depth: int) -> Arguments:
    blocks = random_bytes(channels, depth // 256 * GGML_BYTES[code])
    blocks[:, 1::2] = blocks[:, 1::2] & 0x87 | 0x18  # Wherever a block has an f16, it is near 2^-8.
    return {"codes": blocks, "code": code}


def _aqlm_weight(books: int, channels: int, depth: int) -> Arguments:
    codes = random_bytes(channels, depth // 8, 2)
    return {
        "codes": codes.view(torch.int16 if books == 1 else torch.int8),
        "scales": random_scales((channels, 1), torch.float16),
        "format": "aqlm",
        "table": torch.randn(books, 65536 if books == 1 else 256, 1, 8).half(),
    }


def _codes(storage: Storage, n: int, k: int) -> Tensor:
    format, bits = storage.format, _BITS[storage.code]
    rows = {
        **{"rows": n, "packed": n, "columns": k, "awq": k, "wna16": n // 16},
        **{"gptq": k * bits // 32, "marlin": k // 16, "qqq": k // 16, "marlin_sparse": k // 32},
    }[format]
    size = n * k * bits // (16 if format == "marlin_sparse" else 8)
    codes = random_codes(rows, size // rows, storage.code)
    if format in ("rows", "packed", "columns"):
        return codes.view({"int8": torch.int8, "e4m3": E4M3}.get(storage.code, torch.uint8))
    return codes.view(torch.int32)


def random_weight(storage: Storage, channels: int, depth: int, dtype: torch.dtype) -> Arguments:
    format, code = storage.format, storage.code
    if code == "float":
        values = torch.empty(min(channels, 64), depth, dtype=dtype).normal_(std=depth**-0.5)
        codes = values.repeat(-(-channels // 64), 1)[:channels]
        ops.pack_weight(codes, codes.clone())
        return {"codes": codes, "format": "packed", "code": code}
    if code in GGML_BYTES:
        return _ggml_weight(code, channels, depth)
    if format == "aqlm":
        return _aqlm_weight(storage.books, channels, depth)
    weight: Arguments = {"codes": _codes(storage, channels, depth), "format": format, "code": code}
    groups = -(-depth // (storage.group_size or depth))
    shape: tuple[int, ...] = (groups, channels)
    if format == "qqq":
        weight["table"], shape = (1 + 14 * torch.rand(shape)).half(), (1, channels)
    elif storage.channels_per_scale:
        weight["channels_per_scale"] = storage.channels_per_scale
        shape = (-(-channels // storage.channels_per_scale), groups)
    elif format in ("rows", "packed") and not storage.scales_by_group:
        in_tiles = format == "packed" and groups > 1
        shape = (channels // 32, groups, 32) if in_tiles else (channels, groups)
    scales = random_scales(shape, storage.scale_dtype or dtype)
    weight["scales"] = scales.T if storage.scales_by_group else scales

    if storage.has_zeros and format == "packed":
        weight["zeros"] = random_bytes(*shape) & 15
    elif storage.has_zeros:
        weight["zeros"] = random_bytes(groups, channels * _BITS[code] // 8).view(torch.int32)
    if (
        format == "marlin_sparse"
    ):  # Each quad keeps one of its first two inputs and one of the rest.
        weight["table"] = (random_bytes(depth // 32, 4 * channels) & 0x55 | 0x88).view(torch.int16)
    if format == "packed":
        ops.repack_weight(weight["codes"], weight["codes"].clone(), code=code)
    return weight


def weight_bytes(weight: Arguments) -> int:
    return sum(each.nbytes for each in weight.values() if isinstance(each, Tensor))


def copy_of(weight: Arguments) -> Arguments:
    return {
        name: each.clone() if isinstance(each, Tensor) else each for name, each in weight.items()
    }
