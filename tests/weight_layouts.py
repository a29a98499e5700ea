"""Packers for each weight format, written from its definition and sharing nothing with the kernels.

They take `[n, k]` uint8 codes, and `[n, groups]` scales or zeros.
"""

import torch
from torch.nn import functional

_INTERLEAVE = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
QQQ_SIGNED_INTERLEAVE = [4, 0, 5, 1, 6, 2, 7, 3]


def bit_stream(fields, bits, dtype=torch.int32):
    """Each row's fields from the low bits up. Ones pad the last word, to catch a reader."""
    stream = (fields[..., None] >> torch.arange(bits, dtype=torch.uint8) & 1).flatten(-2)
    stream = functional.pad(stream, (0, -stream.shape[-1] % (8 * dtype.itemsize)), value=1)
    octets = stream.unflatten(-1, (-1, 8)) << torch.arange(8, dtype=torch.uint8)
    return octets.sum(-1, dtype=torch.uint8).contiguous().view(dtype)


def _permuted(rows, sources):
    """Element i of each run of `len(sources)` comes from element `sources[i]` of that run."""
    return rows.unflatten(-1, (-1, len(sources)))[..., sources].flatten(-2)


def _marlin_tiles(codes, bits, format, interleave=None):
    interleave = torch.tensor(interleave or _INTERLEAVE[bits])
    field, per_word = torch.arange(1024), len(interleave)
    u = field - field % per_word + interleave[field % per_word]
    t, j, h, e = u // 32, u // 8 % 4, u // 4 % 2, u % 4
    inputs = 4 * (t % 4) + e if format == "qqq" else 2 * (t % 4) + e % 2 + 8 * (e // 2)
    channels = 8 * (t // 4) + 4 * h + j if format == "marlin_sparse" else 16 * j + 8 * h + t // 4
    tiles = codes.unflatten(0, (-1, 64)).unflatten(2, (-1, 16)).permute(2, 0, 1, 3)
    return bit_stream(tiles[:, :, channels, inputs].flatten(1), bits)


def pack_codes(format, codes, bits, interleave=None):
    """For `marlin_sparse`, `codes` is the `[n, k/2]` that are kept."""
    match format:
        case "rows":
            return bit_stream(codes, bits, torch.uint8)
        case "columns":
            return bit_stream(codes.T, bits, torch.int8 if bits == 8 else torch.int32)
        case "gptq":
            return bit_stream(codes, bits).T.clone(memory_format=torch.contiguous_format)
        case "awq":
            return bit_stream(_permuted(codes.T, _INTERLEAVE[bits]), bits)
        case "wna16":
            return bit_stream(codes.unflatten(0, (-1, 16)).mT.flatten(1), bits)
    return _marlin_tiles(codes, bits, format, interleave)


def marlin_grouped(values):
    return _permuted(values.T, [i + 8 * j for i in range(8) for j in range(8)])


def pack_scales(format, values):
    """Also offsets, and zeros that take a byte each."""
    grouped = values.shape[1] > 1
    if format in ("rows", "aqlm"):
        return values
    if format == "marlin" and grouped:
        return marlin_grouped(values)
    if format in ("marlin", "qqq"):
        return _permuted(
            values.T, [2 * i + 8 * (j // 2) + j % 2 for i in range(4) for j in range(8)]
        )
    if format == "marlin_sparse" and grouped:
        return _permuted(values.T, [j // 2 + 4 * (j % 2) for j in range(8)])
    return values.T.contiguous()


def pack_zeros(format, zeros, bits):
    """As int32 words. GPTQ's zeros reach 2^bits, so `zeros` may be wider than uint8."""
    stored = (zeros - (format == "gptq") * 1).to(torch.uint8)
    fields = marlin_grouped(stored) if format == "marlin" else stored.T
    words = bit_stream(
        _permuted(fields, _INTERLEAVE[bits]) if format in ("awq", "marlin") else fields, bits
    )
    return words.T.contiguous() if format == "rows" else words


def pack_positions(positions):
    """The table of `marlin_sparse`, from the `[n, k/4, 2]` places that each quad keeps."""
    words = bit_stream(positions.flatten(1).to(torch.uint8), 2, torch.int16)
    n, c = torch.arange(len(words))[:, None], torch.arange(words.shape[1])
    column = 128 * (n // 64) + 64 * (n // 2 % 2) + 8 * (n // 8 % 8) + 4 * (n % 2) + n // 4 % 2
    table = torch.empty(len(c) // 2, 2 * len(n), dtype=torch.int16)
    table[c // 2, column + 2 * (c % 2)] = words
    return table
