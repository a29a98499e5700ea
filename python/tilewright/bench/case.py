"""What a benchmark case is, and what cases are built from."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright import runtime

Call = Callable[[], object]


@dataclass
class Case:
    """One job, as each contender does it."""

    ours: dict[str, Call]
    """By way in. The first is the one that ratios refer to."""
    peers: dict[str, Call]
    check: Callable[[], str | None]
    """Raises if our result is wrong. May return a remark."""
    bytes_read: int = 0
    """From DRAM, at the least. With `operations`, this sets the ceiling."""
    operations: int = 0
    copy: Call | None = None
    """The ceiling of an op that stays in cache: a copy of the same bytes."""
    replayed: bool = True
    """On a GPU, whether to time replays of a CUDA graph, which leave out the host's work."""


@dataclass(frozen=True)
class Setup:
    dtype: torch.dtype
    device: str
    compile_peers: bool
    vllm: Any = field(default_factory=lambda: _load_vllm())
    """vLLM's CPU ops, or None."""

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def has_packed_vllm_ops(self) -> bool:
        """vLLM's builds for lower levels lack them, and in another dtype they abort."""
        is_built = self.vllm is not None and runtime.active_isa() in ("avx512_bf16", "amx")
        return is_built and self.dtype is torch.bfloat16

    @property
    def token_counts(self) -> tuple[int, ...]:
        """For ops that only stream their rows."""
        return (1, 512, 16384) if self.on_gpu else (1, 16, 512)

    def dram_bytes(self, *moved: Tensor) -> int:
        """The bytes of these reads and writes, if a GPU's cache cannot hold them."""
        total = sum(each.nbytes for each in moved)
        return total if self.on_gpu and self.copy_count(total) == 1 else 0

    def copy_count(self, bytes_each: int) -> int:
        """How many copies to rotate through so that each is read from DRAM, as in a real model."""
        return -(-uncached_bytes(self.device) // bytes_each)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype).normal_(std=scale)

    def pytorch_peers(self, function: Callable[..., object], *args: object) -> dict[str, Call]:
        peers: dict[str, Call] = {"torch": lambda: function(*args)}
        if self.compile_peers:
            torch.compiler.reset()
            compiled = torch.compile(function, dynamic=False)
            peers["torch.compile"] = lambda: compiled(*args)
        return peers


Builders = dict[str, Callable[[], Case]]


def _load_vllm() -> Any:
    """Loads only the library of a CPU build of vLLM, the one for our level."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    if not any(folder.glob("_C_AVX2*.so")):
        return None
    name = {"avx2": "_C_AVX2", "avx512": "_C_AVX512"}.get(runtime.active_isa(), "_C")
    torch.ops.load_library(str(next(folder.glob(f"{name}.*so"))))
    return torch.ops._C


@functools.cache
def uncached_bytes(device: str) -> int:
    """More than the device's caches hold, several times over."""
    if device == "cuda":
        return 4 * int(torch.cuda.get_device_properties(device).L2_cache_size)
    folders = Path("/sys/devices/system/cpu").glob("cpu*/cache/index3")
    caches = {(f / "shared_cpu_list").read_text(): (f / "size").read_text() for f in folders}
    return max(4 * sum(int(size.rstrip("K\n")) << 10 for size in caches.values()), 256 << 20)


def rotating(function: Callable[[Any], object], operands: Iterable[object]) -> Call:
    cycle = itertools.cycle(list(operands))
    return lambda: function(next(cycle))


def assert_close(got: Tensor, expected: Tensor, share: float = 0.02) -> None:
    """Within `share` of each row's largest value: enough to notice a wrong kernel."""
    errors = (got.float() - expected.float()).abs().amax(-1) / expected.abs().amax(-1)
    if not (errors <= share).all():
        raise RuntimeError(f"the result is wrong, by {errors.max():.3g} of a row's largest value")
