"""Writes to the KV cache, and to DeepSeek-V4's K cache."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.compat import sglang

_SGLANG_MODULE = "sglang.srt.layers.attention.dsv4.quant_k_cache"


def _quantized(key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tiles = key[:, :448].float().unflatten(1, (7, 64))
    exponents = (tiles.abs().amax(2, keepdim=True).clamp(min=1e-8) / 448).log2().ceil()
    values = (tiles * (-exponents).exp2()).to(torch.float8_e4m3fn)
    return values, key[:, 448:].contiguous(), (exponents + 127).to(torch.uint8)


def _latent(setup: Setup, tokens: int) -> Case:
    key = torch.randn(tokens, 512, dtype=torch.bfloat16)
    keys = [key.clone() for _ in range(setup.copy_count(key.nbytes))]
    pack = sglang.quant_to_nope_fp8_rope_bf16_pack_triton(key)
    planes = (pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0)
    pages, slots = torch.empty(tokens // 256, 149760, dtype=torch.uint8), torch.randperm(tokens)
    ours: dict[str, Call] = {
        "adapter": rotating(sglang.quant_to_nope_fp8_rope_bf16_pack_triton, keys),
        "ops": rotating(partial(ops.quantize_latent, *planes), keys),
        "into pages": rotating(lambda each: ops.write_latent_cache(pages, each, slots, 256), keys),
    }
    peers = setup.pytorch_peers(_quantized, key)
    if setup.on_gpu and find_spec("sglang") is not None:
        theirs = import_module(_SGLANG_MODULE).quant_to_nope_fp8_rope_bf16_pack_triton
        peers["SGLang"] = rotating(theirs, keys)

    def check() -> None:
        scales = (planes[2].float() - 127).exp2().repeat_interleave(64, 1)
        assert_close(planes[0].float() * scales, key[:, :448], 2**-4)

    return Case(ours, peers, check, key.nbytes)


def _write(setup: Setup, tokens: int) -> Case:
    key, value = setup.random(2, tokens, 8, 128)
    keys, values = setup.random(2, 2 * tokens // 16 + 1, 8, 16, 128)
    slots = torch.randperm(2 * tokens)[:tokens]
    ours = partial(ops.write_kv_cache, keys, values, key, value, slots)

    def plain() -> None:
        pages, offsets = slots // 16, slots % 16
        keys[pages, :, offsets], values[pages, :, offsets] = key, value

    def check() -> None:
        ours()
        assert_close(values[slots // 16, :, slots % 16], value)

    copy = partial(keys.new_empty(2, *key.shape).copy_, torch.stack((key, value)))
    return Case({"ops": ours}, {"torch": plain}, check, copy=copy)


def cases(setup: Setup) -> Builders:
    sizes = (1024, 16384, 131072) if setup.on_gpu else (1024, 16384)
    builders: Builders = {f"K-cache pack {n}": partial(_latent, setup, n) for n in sizes}
    return builders | {f"cache write {n}x8x128": partial(_write, setup, n) for n in (16, 8192)}
