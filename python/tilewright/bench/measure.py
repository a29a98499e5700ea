"""Times a case. Shared machines drift, so only figures from the same round are ever divided."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import torch

from tilewright import _native
from tilewright.bench import clocks
from tilewright.bench.case import Call, Case, Setup, uncached_bytes

_PROBE_OPERATIONS = 4 * 10**9


@dataclass
class Result:
    name: str
    seconds: dict[str, float]
    """The median for each way in."""
    peer_seconds: dict[str, float]
    ratios: dict[str, float]
    """How many times faster we are than each peer: the median over rounds."""
    ceiling: str | None
    ceiling_share: float | None
    probes: dict[str, float]
    """Bytes or operations a second."""
    scratch_bytes: int | None
    """On the CPU."""
    remark: str | None

    @property
    def best_peer(self) -> str | None:
        return min(self.ratios, key=self.ratios.__getitem__, default=None)


def measure(name: str, case: Case, setup: Setup, rounds: int) -> Result:
    remark = case.check()
    probes: dict[str, tuple[Call, float, float]] = {}  # The call, its work, and the case's work.
    if case.bytes_read:
        memory = _probe_memory(setup.device)
        read = functools.partial(_native.function("probe_read"), memory)
        probes["DRAM"] = (read, len(memory), case.bytes_read)
    if case.operations:
        probes["compute"] = (*_compute_probe(setup), case.operations)
    if case.copy is not None:
        probes["copy"] = (case.copy, 1, 1)

    calls = {**case.ours, **case.peers, **{key: probe[0] for key, probe in probes.items()}}
    on_gpu = clocks.replays if case.replayed else clocks.gpu_wall_time
    times = _interleave(calls, on_gpu if setup.on_gpu else clocks.wall_time, rounds)
    ours = times[next(iter(case.ours))]

    def relative(key: str) -> float:
        return median(other / own for other, own in zip(times[key], ours, strict=True))

    shares = {key: relative(key) * needed / done for key, (_, done, needed) in probes.items()}
    ceiling = max(shares, key=shares.__getitem__, default=None)
    return Result(
        name=name,
        seconds={key: median(times[key]) for key in case.ours},
        peer_seconds={key: median(times[key]) for key in case.peers},
        ratios={key: relative(key) for key in case.peers},
        ceiling=ceiling,
        ceiling_share=None if ceiling is None else shares[ceiling],
        probes={key: done / median(times[key]) for key, (_, done, _) in probes.items()},
        scratch_bytes=None if setup.on_gpu else _scratch_bytes(next(iter(case.ours.values()))),
        remark=remark,
    )


@functools.cache
def _probe_memory(device: str) -> torch.Tensor:
    size = (8 if device == "cuda" else 2) * uncached_bytes(device)
    return torch.randint(256, (size,), dtype=torch.uint8, device=device)


def _compute_probe(setup: Setup) -> tuple[Call, float]:
    """On a GPU, the ceiling is cuBLAS on a large product."""
    if setup.on_gpu:
        left, right, out = torch.randn(3, 8192, 8192, dtype=setup.dtype, device=setup.device)
        return functools.partial(torch.mm, left, right.T, out=out), 2 * 8192**3
    sample = torch.empty(1, dtype=setup.dtype)
    multiply = functools.partial(_native.function("probe_multiply"), sample, _PROBE_OPERATIONS)
    return multiply, _PROBE_OPERATIONS


def _interleave(
    calls: dict[str, Call], clock: Callable[[Call], clocks.Turn], rounds: int
) -> dict[str, list[float]]:
    turns = {key: clock(call) for key, call in calls.items()}
    times: dict[str, list[float]] = {key: [] for key in calls}
    for index in range(rounds):
        for key in calls if index % 2 else reversed(calls):
            times[key].append(turns[key]())
    return times


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def _allocated_bytes() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counters = mallinfo().counters
    return int(counters[4] + counters[7])  # Mapped chunks, and chunks in use on the heaps.


def _scratch_bytes(call: Call) -> int:
    """A thread keeps the scratch memory of its largest call, so a new thread shows it."""
    threads = torch.get_num_threads()

    @torch.inference_mode()
    def on_new_thread() -> int:
        torch.set_num_threads(threads)
        before = _allocated_bytes()
        call()
        call()
        return max(_allocated_bytes() - before, 0)

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(on_new_thread).result()
