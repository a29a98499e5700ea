"""Guarded memory and comparisons, shared by all tests."""

import contextlib
import ctypes
import math
import mmap
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import strategies as st

from tilewright import runtime

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
FP8S = [torch.float8_e4m3fn, torch.float8_e5m2]
CPU_LEVELS = [isa for isa in (*runtime.ISAS, "amx_emulated") if not runtime.isa_obstacle(isa)]

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: str(dtype)[6:])
# In place of every CPU level, for logic that all of them share.
each_device = pytest.mark.parametrize("anywhere", [runtime.active_isa(), "cuda"], indirect=True)
seeds = st.integers(0, 2**31)

_GUARD = 0xA5
_POISON = 0xFF  # NaN in every float format, and -1 as an integer.
_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on.
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Memory:
    """Makes tensors between guard bytes. On the CPU each ends at an unreadable page."""

    def __init__(self, device, back_end=None):
        self.device = device
        self.back_end = back_end or device
        self.on_gpu = self.back_end.startswith("cuda")
        self._guards = []

    def poisoned(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        if self.device == "cpu":
            usable = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
            whole = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
            assert _libc.mprotect(whole.data_ptr() + usable, mmap.PAGESIZE, 0) == 0
            guards, data = [whole[: usable - size]], whole[usable - size : usable]
        else:
            whole = torch.empty(size + 512, dtype=torch.uint8, device=self.device)
            guards, data = [whole[:256], whole[256 + size :]], whole[256 : 256 + size]
        if len(self._guards) > 200:  # Property tests would otherwise run out of mappings.
            self.check_guards()
        self._guards += [guard.fill_(_GUARD) for guard in guards]
        return data.fill_(_POISON).view(dtype).view(shape)

    def put(self, tensor):
        if tensor is None:
            return None
        return self.poisoned(tensor.shape, tensor.dtype).copy_(tensor)

    def random(self, shape, dtype, scale=1.0):
        return self.put((torch.randn(shape) * scale).to(dtype))

    def sliced(self, shape, dtype, margin=3):
        """Random values whose rows are column slices of a wider, poisoned tensor."""
        wide = self.poisoned((*shape[:-1], shape[-1] + margin), dtype)
        return wide[..., margin:].copy_(torch.randn(shape).to(dtype))

    def check_guards(self):
        assert all((guard == _GUARD).all() for guard in self._guards), "a guard was overwritten"
        self._guards.clear()


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


def is_poison(tensor):
    return bool((bits(tensor) == _POISON).all())


def assert_same_bits(got, expected):
    assert got.shape == expected.shape
    assert torch.equal(bits(got), bits(expected))


def assert_rounded(got, exact, slack=0.0, roundings=1.25):
    """Each element of `got` is `exact`, off by at most `roundings` roundings plus `slack`.

    `slack` covers error from before the last rounding, and broadcasts like `exact`.
    """
    assert got.shape == exact.shape
    info = torch.finfo(got.dtype)
    got, exact = got.double(), exact.to(got.device).double()
    # bf16 instructions flush subnormals; f16 and fp8 keep them.
    floor = info.tiny * info.eps if info.tiny > 1e-30 else 2 * info.tiny
    allowed = exact.abs() * (roundings * info.eps / 2) + floor + slack
    same = (got == exact) | (got.isnan() & exact.isnan())
    excess = torch.where(same, 0.0, ((got - exact).abs() / allowed).nan_to_num(math.inf))
    if excess.numel() and excess.max() > 1:
        worst = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
        raise AssertionError(
            f"{int((excess > 1).sum())} of {excess.numel()} elements are wrong. At {worst}: got "
            f"{got[worst]:.9g}, expected {exact[worst]:.9g}, {excess[worst]:.3g}x the tolerance"
        )


@contextlib.contextmanager
def refused(match, *untouched, error=ValueError):
    """The block raises a one-line error, and leaves the tensors as they were."""
    before = [bits(tensor).clone() for tensor in untouched]
    with pytest.raises(error, match=match) as raised:
        yield
    assert "\n" not in str(raised.value)
    for tensor, old in zip(untouched, before, strict=True):
        assert torch.equal(bits(tensor), old)


def at_thread_counts(compute, counts=(1, 2, 3, 7, 32)):
    """Asserts that `compute()` gives the same bits at each thread count, and returns them."""
    results = []
    for count in counts:
        torch.set_num_threads(count)
        results.append(compute())
    for result in results[1:]:
        assert_same_bits(result, results[0])
    return results[0]


def untouched_memory(shape, dtype, sparse=False):
    """Zeros that take no memory until they are written, for tensors past 2^31 elements.

    Huge pages make them quick to read whole. Pass `sparse` if scattered rows will be written.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=flags)
    with contextlib.suppress(OSError):  # The OS may have no huge pages.
        pages.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def run_python(source, **environment):
    """What `source` prints in a new process, for settings that are read only once."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
