"""Random weights in every format: the keyword arguments of the ops, and the matrix they mean."""

import dataclasses
import math

import gguf
import pytest
import torch

import weight_layouts as layouts
from references import E2M1
from tilewright import ops

E4M3 = torch.float8_e4m3fn
BITS = {"int8": 8, "int4": 4, "e4m3": 8, "e2m1": 4, "uint2": 2, "uint3": 3, "uint4": 4, "uint8": 8}

# The byte at which each of a block's f16 factors starts. A second one scales an offset.
_GGML_FACTORS = {
    **dict.fromkeys(["q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs", "iq1_s"], (0,)),
    **dict.fromkeys(["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"], (0,)),
    **dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], (0, 2)),
    **{"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,), "iq1_m": ()},
}
GGML_CODES = sorted(_GGML_FACTORS)

# Formats that take scales for any groups, and their codes.
_BYTE_CODES = ["int8", "e4m3", "e2m1", "uint4", "uint8"]
_CODES = {
    "rows": [*_BYTE_CODES, "int4"],
    "packed": _BYTE_CODES,
    "columns": ["int8", "int4"],
    "gptq": ["uint2", "uint3", "uint4", "uint8", "e4m3"],
    "awq": ["uint4", "uint8"],
    "wna16": ["uint4"],
    "marlin": ["uint4", "uint8", "e4m3"],
    "marlin_sparse": ["uint4", "uint8"],
}
SCALED_KINDS = [f"{format}.{code}" for format, codes in _CODES.items() for code in codes]
KINDS = [*SCALED_KINDS, "qqq.channel", "qqq.group", "aqlm.1x16", "aqlm.2x8"]
KINDS += [f"ggml.{code}" for code in GGML_CODES]
each_kind = pytest.mark.parametrize("kind", KINDS)


@dataclasses.dataclass
class Weight:
    arguments: dict
    exact: torch.Tensor  # float64 [n, k], with inputs in their stored order.
    magnitude: torch.Tensor  # The same without cancellation between products and offsets.
    may_round: bool  # Whether it may be rounded to the dtype of a float x.

    def __getitem__(self, name):
        return self.arguments[name]

    def changed(self, change):
        """With `change` applied to each tensor."""
        tensors = {name: each for name, each in self.arguments.items() if torch.is_tensor(each)}
        changed = {name: change(each) for name, each in tensors.items()}
        return dataclasses.replace(self, arguments=self.arguments | changed)


def has_zeros(kind):
    return kind in SCALED_KINDS and "uint" in kind and "sparse" not in kind


def fitted(kind, channels, depth):
    """The smallest shape from this one up that `kind` holds."""
    format, code = kind.split(".")
    granule = {
        "columns": (8 if code == "int4" else 1, 1),
        "awq": (32 // BITS.get(code, 8), 1),
        "wna16": (16, 1),
        "marlin": (64, 16),
        "marlin_sparse": (64, 32),
        "qqq": (64, 128 if code == "group" else 16),
        "aqlm": (1, 8),
        "ggml": (1, 32 if code.endswith(("_0", "_1", "_nl")) else 256),
    }.get(format, (1, 1))
    return tuple(size + -size % unit for size, unit in zip((channels, depth), granule, strict=True))


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def values_of(codes, code):
    if code == "e2m1":
        return torch.tensor(E2M1 + [-each for each in E2M1]).double()[codes.long()]
    if code == "int4":
        return (codes ^ 8).double() - 8
    return codes.view({"int8": torch.int8, "e4m3": E4M3}.get(code, torch.uint8)).double()


def random_scales(shape, dtype, size=1.0, powers_of_two=False):
    """Of either sign, from a quarter of `size` up to it. uint8 is e8m0, which has no sign."""
    exponents = math.log2(size) - 2 * torch.rand(shape)
    if dtype is torch.uint8:
        return (127 + exponents).round().to(dtype)
    signs = 2 * torch.randint(2, shape) - 1
    return (signs * (exponents.round() if powers_of_two else exponents).exp2()).to(dtype)


def scale_values(scales):
    if scales.dtype is not torch.uint8:
        return scales.double()
    return (2.0 ** (scales.double() - 127)).masked_fill(scales == 255, math.nan)


def _sparse(codes):
    """The codes that are kept, which inputs they are, and the table that says so."""
    channels, depth = codes.shape
    positions = torch.rand(channels, depth // 4, 4).argsort()[..., :2].sort().values
    kept = torch.zeros(channels, depth // 4, 4, dtype=torch.bool).scatter_(2, positions, True)
    kept = kept.flatten(1)
    return codes[kept].view(channels, -1), kept, layouts.pack_positions(positions)


def scaled_weight(
    format,
    code,
    channels,
    depth,
    group_size=0,
    *,
    codes=None,
    scales=torch.float32,
    powers_of_two=False,
    channels_per_scale=0,
    zeros=None,
    offsets=None,
    groups=False,
    global_scale=None,
):
    """`scales` is None, a dtype or the `[n, groups]` values. `zeros` is a dtype or the one zero.

    `groups` is each input's group, or True for random ones.
    """
    bits, size = BITS[code], group_size or depth
    count = math.ceil(depth / size)
    arguments = {"format": format, "code": code}
    if codes is None:
        codes = random_bytes(channels, depth, below=2**bits)
        if code == "e4m3":
            codes.masked_fill_(codes % 128 == 127, 1)
    group = torch.arange(depth) // size
    if groups is not False:
        drawn = torch.randint(count, (depth,), dtype=torch.int32)
        group = arguments["groups"] = drawn if groups is True else groups
    elif group_size:
        arguments["group_size"] = group_size
    if channels_per_scale:
        arguments["channels_per_scale"] = channels_per_scale
    scale_row = torch.arange(channels) // (channels_per_scale or 1)
    shape = (int(scale_row[-1]) + 1, count)

    def table(name, values):
        arguments[name] = layouts.pack_scales(format, values)
        return values[scale_row]

    exact = values_of(codes, code)
    if zeros is torch.int32:
        values = torch.randint(2**bits, (channels, count)) + (format == "gptq")
        arguments["zeros"] = layouts.pack_zeros(format, values, bits)
        exact -= values[:, group]
    elif zeros is torch.uint8:
        exact -= table("zeros", random_bytes(*shape, below=2**bits))[:, group]
    elif zeros is not None:
        arguments["zero"] = zeros
        exact -= zeros
    elif code.startswith("uint"):
        exact -= 2 ** (bits - 1)
    if isinstance(scales, torch.dtype):
        scales = random_scales(shape, scales, 1 if scales is E4M3 else 2**-bits, powers_of_two)
    if scales is not None:
        exact *= scale_values(table("scales", scales))[:, group]
    magnitude = exact.abs()
    if offsets is not None:
        added = table("offsets", random_scales(shape, offsets, 0.25)).double()[:, group]
        exact, magnitude = exact + added, magnitude + added.abs()
    if global_scale is not None:
        arguments["global_scale"] = torch.tensor([global_scale])
        factor = arguments["global_scale"].double()
        exact, magnitude = exact * factor, magnitude * factor.abs()
    if format == "marlin_sparse":
        codes, kept, arguments["table"] = _sparse(codes)
        exact, magnitude = exact * kept, magnitude * kept
    arguments["codes"] = layouts.pack_codes(format, codes, bits)
    return Weight(arguments, exact, magnitude, count > 1 or offsets is not None)


def packed(weight, tiles=True):
    """`weight` repacked by the op, on the device under test. `tiles` takes its scales along."""
    (channels, depth), given = weight.exact.shape, weight.arguments
    width = math.ceil(depth * BITS[given["code"]] / 8)
    moved = {"codes": torch.empty(channels, width, dtype=torch.uint8)}
    names = ["codes", "format", "code"]
    if tiles and "scales" in given and not given.keys() & {"channels_per_scale", "groups"}:
        names += ["scales", "zeros", "group_size"]
        shape = (math.ceil(channels / 32), math.ceil(depth / given.get("group_size", depth)), 32)
        moved["scales"] = torch.empty(shape, dtype=given["scales"].dtype)
        if "zeros" in given:
            moved["zeros"] = torch.empty(shape, dtype=torch.uint8)
    ops.repack_weight(
        moved["codes"],
        **{name: given[name] for name in names if name in given},
        scales_out=moved.get("scales"),
        zeros_out=moved.get("zeros"),
    )
    return dataclasses.replace(weight, arguments=given | moved | {"format": "packed"})


def _qqq_weight(channels, depth, grouped):
    codes, scales = (
        random_bytes(channels, depth, below=16),
        random_scales((channels, 1), torch.float32),
    )
    scales /= 128
    arguments = {"format": "qqq", "code": "uint4", "scales": layouts.pack_scales("qqq", scales)}
    if grouped:  # A few products pass the range of int8, and saturate.
        steps = random_scales((channels, depth // 128), torch.float16, 18)
        arguments["table"] = layouts.marlin_grouped(steps)
        products = (codes.double() - 8) * steps.double().repeat_interleave(128, 1)
        exact = products.round().clamp(-128, 127) * scales
    else:
        exact = (codes << 4).view(torch.int8).double() * scales
    interleave = None if grouped else layouts.QQQ_SIGNED_INTERLEAVE
    arguments["codes"] = layouts.pack_codes("qqq", codes, 4, interleave)
    return Weight(arguments, exact, exact.abs(), False)


def _aqlm_weight(channels, depth, books):
    entries, dtype = (65536, torch.int16) if books == 1 else (256, torch.int8)
    table = torch.randn(books, entries, 1, 8).half()
    codes = torch.randint(entries, (channels, depth // 8, books))
    scales = random_scales((channels, 1), torch.float16, 0.25)
    terms = table[torch.arange(books), codes, 0].double() * scales[..., None, None]
    arguments = {"format": "aqlm", "codes": codes.to(dtype), "scales": scales, "table": table}
    return Weight(arguments, terms.sum(2).flatten(1), terms.abs().sum(2).flatten(1), True)


def _ggml_weight(code, channels, depth):
    """Random bytes but for the f16 factors. A large matrix draws from a pool, as gguf is slow."""
    ggml_type = gguf.GGMLQuantizationType[code.upper()]
    inputs, size = gguf.GGML_QUANT_SIZES[ggml_type]
    count = channels * depth // inputs
    pool = random_bytes(min(count, 4000), size)

    def factors():
        return random_scales((len(pool), 1), torch.float16, 2**-9).view(torch.uint8)

    def decoded(blocks):
        return torch.tensor(gguf.dequantize(blocks.cpu().numpy(), ggml_type)).double()

    for start in _GGML_FACTORS[code]:
        pool[:, start : start + 2] = factors()
    if code == "iq1_m":  # Its factor is in the top nibbles of the last four uint16.
        nibbles = torch.stack([(factor := factors()) << 4, factor & 0xF0], 2).flatten(1)
        pool[:, 49::2] = pool[:, 49::2] & 15 | nibbles
    without_offsets = pool.clone()
    for start in _GGML_FACTORS[code][1:]:
        without_offsets[:, start : start + 2] = 0
    exact, products = decoded(pool), decoded(without_offsets)
    magnitude = products.abs() + (exact - products).abs()
    picks = (torch.randperm(count) % len(pool)).view(channels, -1)
    arguments = {"code": code, "codes": pool[picks].flatten(1)}
    return Weight(arguments, exact[picks].flatten(1), magnitude[picks].flatten(1), True)


def random_weight(kind, channels, depth, group_size=0, *, order=False, tiles=True, **options):
    """Of at least this shape. Kinds outside `SCALED_KINDS` have their own groups and options."""
    format, code = kind.split(".")
    channels, depth = fitted(kind, channels, depth)
    if format == "ggml":
        weight = _ggml_weight(code, channels, depth)
    elif format == "aqlm":
        weight = _aqlm_weight(channels, depth, int(code[0]))
    elif format == "qqq":
        weight = _qqq_weight(channels, depth, code == "group")
    elif format == "packed":
        weight = packed(scaled_weight("rows", code, channels, depth, group_size, **options), tiles)
    else:
        weight = scaled_weight(format, code, channels, depth, group_size, **options)
    if order:
        weight.arguments["order"] = torch.randperm(depth, dtype=torch.int32)
    return weight


def usual_weight(kind, channels, depth, group_size=128, **options):
    """With the scales and zeros that checkpoints of this kind have."""
    usual = {"scales": torch.uint8 if kind.endswith("e2m1") else torch.float16}
    usual |= {"zeros": torch.int32} if has_zeros(kind) else {}
    return random_weight(kind, channels, depth, group_size, **usual | options)


def every_code(kind, keep_nan=False):
    """Unscaled, with each code at each of 32 places."""
    code = kind.split(".")[1]
    codes = ((torch.arange(256)[:, None] + 3 * torch.arange(32)) % 2 ** BITS[code]).to(torch.uint8)
    if code == "e4m3" and not keep_nan:
        codes.masked_fill_(codes % 128 == 127, 0)
    return random_weight(kind, 256, 32, codes=codes, scales=None)


def every_scale(kind, dtype, largest=255):
    """With each byte as a scale. A `largest` below 255 also leaves out e4m3's other NaN."""
    scales = torch.arange(256).clamp(max=largest if dtype is torch.uint8 else 255).to(torch.uint8)
    if dtype is E4M3 and largest < 255:
        scales.masked_fill_(scales % 128 == 127, 0)
    return random_weight(kind, 128, 64, 32, scales=scales.view(dtype).view(128, 2))
