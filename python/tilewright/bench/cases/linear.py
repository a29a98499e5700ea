"""Dense linear layers, with weights that come from DRAM."""

import weakref
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops, runtime
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.compat import vllm_cpu

_SHAPES = [(rows, 4096, 14336) for rows in (1, 4, 16, 64, 512)]  # Llama 3 8B
_SHAPES += [(1, 576, 3072), (512, 576, 3072), (512, 1536, 576)]  # SmolLM2-135M
_SHAPES += [(7, 7392, 2736), (201, 7392, 2736)]  # A tensor-parallel shard


def _vllm_peers(setup: Setup, out: Tensor, x: Tensor, weights: list[Tensor]) -> dict[str, Call]:
    vllm = setup.vllm
    try:
        handles = [torch.tensor(vllm.create_onednn_mm_handler(weight.T, 32)) for weight in weights]
    except RuntimeError:  # oneDNN lacks some dtypes at some levels. vLLM then uses PyTorch.
        return {}
    peers = {"vLLM oneDNN": rotating(lambda handle: vllm.onednn_mm(out, x, None, handle), handles)}
    for handle in handles:
        weakref.finalize(handle, vllm.release_dnnl_matmul_handler, int(handle))
    # vLLM's other kernel, which it uses on AMX.
    if runtime.active_isa() == "amx" and setup.dtype is torch.bfloat16:
        packed = [vllm.convert_weight_packed(weight) for weight in weights]
        kernel = vllm.weight_packed_linear
        leading = (out, x) if kernel.default._schema.arguments[0].name == "out" else (x,)
        peers["vLLM packed"] = rotating(lambda weight: kernel(*leading, weight, None, True), packed)
    return peers


def _linear(setup: Setup, rows: int, depth: int, channels: int, packs: bool = True) -> Case:
    x, out = setup.random(rows, depth), setup.random(rows, channels)
    weight = setup.random(channels, depth, scale=0.02)
    plain = [weight.clone() for _ in range(setup.copy_count(weight.nbytes))]
    stored = [vllm_cpu.convert_weight_packed(each) for each in plain] if packs else plain
    layout: ops.Layout = "packed" if packs else "rows"
    ours = {
        "ops": rotating(lambda each: ops.linear(out, x, each, layout=layout), stored),
        "adapter": rotating(
            lambda each: vllm_cpu.weight_packed_linear(x, each, None, packs), stored
        ),
    }
    peers = {"torch": rotating(lambda each: functional.linear(x, each), plain)}
    if setup.vllm is not None and packs:
        peers |= _vllm_peers(setup, out, x, plain)

    def check() -> None:
        ours["ops"]()
        assert_close(out, functional.linear(x.float(), weight.float()))

    return Case(ours, peers, check, weight.nbytes, 2 * rows * weight.numel())


def cases(setup: Setup) -> Builders:
    builders: Builders = {
        f"linear {depth}x{channels} M={rows}": partial(_linear, setup, rows, depth, channels)
        for rows, depth, channels in _SHAPES
    }
    for rows in (1, 512):
        name = f"linear unpacked 4096x4096 M={rows}"
        builders[name] = partial(_linear, setup, rows, 4096, 4096, packs=False)
    return builders
