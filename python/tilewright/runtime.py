"""Which CPU level, threads and GPU the kernels use."""

from collections.abc import Sequence

import torch

from tilewright import _native

ISAS = ("avx2", "avx512", "avx512_bf16", "amx")
"""The CPU levels, slowest first."""

_TEST_ISA = "amx_emulated"


def _known(isa: str) -> str:
    if isa not in (*ISAS, _TEST_ISA):
        raise ValueError(f"the CPU level must be one of {', '.join(ISAS)}, got {isa!r}")
    return isa


def active_isa() -> str:
    """The level in use: the fastest that this CPU runs, capped by `TILEWRIGHT_ISA`."""
    return str(_native.function("active_isa")())


def set_isa(isa: str) -> None:
    """Switch the process to a level, while no op is running. Packed data stays valid."""
    _native.function("set_isa")(_known(isa))


def isa_obstacle(isa: str) -> str | None:
    """Why a level cannot run here, or None if it can."""
    return str(_native.function("isa_obstacle")(_known(isa))) or None


def cuda_obstacle() -> str | None:
    """Why ops on CUDA tensors cannot run here, or None if they can."""
    return str(_native.function("cuda_obstacle")()) or None


def cuda_attribute(attribute: int, device: int = -1) -> int:
    """The value of a `cudaDeviceAttr`. A negative `device` is the current one."""
    return int(_native.function("cuda_attribute")(attribute, device))


def check_cuda_faults() -> None:
    """Raise `ValueError` if a CUDA kernel that has finished met a bad index or value.

    Every op on CUDA tensors starts with this. It does not wait for the GPU.
    """
    _native.function("check_cuda_faults")()


def thread_count() -> int:
    """How many threads an op may use. `torch.set_num_threads` sets it."""
    torch.get_num_threads()  # On a new thread, this is what passes the setting on to OpenMP.
    return int(_native.function("thread_count")())


def bind_memory(nodes: Sequence[int]) -> None:
    """Move the process's memory to these NUMA nodes, and keep what ops allocate there.

    Memory is bound to one node, or interleaved over several. No nodes is a no-op. Raises `OSError`
    if the OS refuses.
    """
    thread_count()
    if refusal := _native.function("bind_memory")(torch.tensor(nodes, dtype=torch.int64)):
        raise OSError(f"cannot bind memory to the NUMA nodes {list(nodes)}: {refusal}")
