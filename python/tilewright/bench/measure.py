"""Times a case. Shared machines drift, so only figures from the same round are ever divided."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import torch

from tilewright import _native
from tilewright.bench.case import Call, Case, uncached_bytes

_TURN_SECONDS = 0.03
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
    scratch_bytes: int
    remark: str | None

    @property
    def best_peer(self) -> str | None:
        return min(self.ratios, key=self.ratios.__getitem__, default=None)


def measure(name: str, case: Case, dtype: torch.dtype, rounds: int) -> Result:
    remark = case.check()
    probes: dict[str, tuple[Call, float, float]] = {}  # The call, its work, and the case's work.
    if case.bytes_read:
        memory = _probe_memory()
        read = functools.partial(_native.function("probe_read"), memory)
        probes["DRAM"] = (read, len(memory), case.bytes_read)
    if case.operations:
        sample = torch.empty(1, dtype=dtype)
        multiply = functools.partial(_native.function("probe_multiply"), sample, _PROBE_OPERATIONS)
        probes["compute"] = (multiply, _PROBE_OPERATIONS, case.operations)
    if case.copy is not None:
        probes["copy"] = (case.copy, 1, 1)

    calls = {**case.ours, **case.peers, **{key: probe[0] for key, probe in probes.items()}}
    times = _interleave(calls, rounds)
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
        scratch_bytes=_scratch_bytes(next(iter(case.ours.values()))),
        remark=remark,
    )


@functools.cache
def _probe_memory() -> torch.Tensor:
    return torch.randint(256, (2 * uncached_bytes(),), dtype=torch.uint8)


def _time(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _interleave(calls: dict[str, Call], rounds: int) -> dict[str, list[float]]:
    repeats = dict.fromkeys(calls, 1)
    for key, call in calls.items():
        call()
        while _time(call, repeats[key]) * repeats[key] < _TURN_SECONDS / 2:
            repeats[key] *= 2
    times: dict[str, list[float]] = {key: [] for key in calls}
    for index in range(rounds):
        for key in calls if index % 2 else reversed(calls):
            times[key].append(_time(calls[key], repeats[key]))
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
