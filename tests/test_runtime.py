import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from calls import THREADED_ROWS, example
from harness import CPU_LEVELS, refused, run_python
from tilewright import ops, runtime
from tilewright.compat import vllm_cpu

USABLE = [isa for isa in runtime.ISAS if isa in CPU_LEVELS]


def cpu_info(field):
    return re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[1]


@pytest.mark.parametrize("cap", ["", *runtime.ISAS])
def test_the_environment_caps_the_level(cap):
    allowed = runtime.ISAS[: runtime.ISAS.index(cap or "amx") + 1]
    levels = [isa for isa in allowed if isa in USABLE]
    if levels[-1] == "avx512_bf16" != cap and cpu_info("vendor_id") != "AuthenticAMD":
        levels.pop()  # Slower than FMA there, so it is used only when named.
    source = "from tilewright import runtime; print(runtime.active_isa())"
    assert run_python(source, TILEWRIGHT_ISA=cap) == levels[-1]


def test_a_bad_cap_stops_every_op_with_one_line():
    source = """
import torch
from tilewright import ops, runtime
out = torch.zeros(4)
for call in [runtime.active_isa, *[lambda: ops.rms_norm(out, torch.ones(4))] * 2]:
    try:
        call()
    except ValueError as error:
        print(error)
assert not out.any()
"""
    message = "TILEWRIGHT_ISA must be avx2, avx512, avx512_bf16 or amx, got 'sse2'"
    assert run_python(source, TILEWRIGHT_ISA="sse2").splitlines() == [message] * 3


@pytest.mark.parametrize("isa", runtime.ISAS)
def test_a_level_is_either_set_or_refused_with_its_obstacle(isa):
    before = runtime.active_isa()
    if obstacle := runtime.isa_obstacle(isa):
        with refused(re.escape(f"cannot use {isa}: {obstacle}")):
            runtime.set_isa(isa)
    else:
        runtime.set_isa(isa)
    assert runtime.active_isa() == (before if obstacle else isa)


@pytest.mark.skipif("avx512_bf16" not in USABLE, reason="needs bf16 instructions")
def test_setting_a_level_changes_the_kernels():
    x, out = torch.randn(8, 4000).bfloat16(), torch.empty(2, 8, 8)
    for isa, result in zip(("avx2", "avx512_bf16"), out, strict=True):
        runtime.set_isa(isa)
        ops.linear(result, x, x)
    assert not torch.equal(*out), "these levels sum in different orders"
    torch.testing.assert_close(*out, rtol=1e-5, atol=1e-3)


def test_obstacles_agree_with_the_flags_that_linux_reports():
    flags, needed = set(cpu_info("flags").split()), set()
    for isa, more in {
        "avx2": "avx2 fma f16c",
        "avx512": "avx512f avx512bw avx512dq avx512vl avx512_vnni",
        "avx512_bf16": "avx512_bf16 avx512vbmi",
        "amx": "amx_tile amx_bf16",
    }.items():
        needed.update(more.split())
        obstacle = runtime.isa_obstacle(isa)
        if needed <= flags:
            assert obstacle is None or "did not grant AMX" in obstacle
        else:
            assert obstacle is not None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_the_cuda_obstacle_is_one_line():
    assert len(runtime.cuda_obstacle().splitlines()) == 1


@pytest.mark.parametrize("function", [runtime.set_isa, runtime.isa_obstacle])
@pytest.mark.parametrize("isa", ["neon", "AVX2", "", None, 2])
def test_unknown_levels(function, isa):
    with refused(f"must be one of avx2, avx512, avx512_bf16, amx, got {isa!r}$"):
        function(isa)


def test_the_thread_count_follows_pytorch_on_every_thread():
    for count in (1, 5, 2):
        torch.set_num_threads(count)
        assert runtime.thread_count() == count
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(runtime.thread_count).result() == count


@pytest.mark.parametrize("way", [ops, torch.ops.tilewright], ids=["ops", "torch.ops"])
@pytest.mark.parametrize("count", [1, 5])
def test_an_op_on_a_new_thread_starts_as_many_threads_as_pytorch_allows(way, count):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def started_by_a_call():
        before = threads()
        way.rms_norm(**arguments)
        return len(threads() - before)

    arguments = example("rms_norm", THREADED_ROWS)
    torch.set_num_threads(count)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(started_by_a_call).result() == count - 1


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
def test_memory_is_bound_for_threads_that_already_run():
    source = """
import pathlib, torch, warnings
from tilewright import ops
from tilewright.compat import vllm_cpu
def policies():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return [(task / "numa_maps").read_text().split()[1] for task in tasks]
torch.set_num_threads(3)
ops.rms_norm(*torch.ones(2, 512, 4096))
vllm_cpu.init_cpu_memory_env([])
assert set(policies()) == {"default"}
with warnings.catch_warnings(record=True) as caught:
    vllm_cpu.init_cpu_memory_env([0])
print(caught[0].message if caught else policies().count("bind:0"))
"""
    outcome = run_python(source)
    if "not permitted" in outcome:
        pytest.skip(outcome)
    assert outcome == "3"


def test_nodes_that_do_not_exist_are_named():
    with pytest.warns(RuntimeWarning, match=r"cannot bind memory to the NUMA nodes \[1000\]: "):
        vllm_cpu.init_cpu_memory_env([1000])
    with refused("`nodes` must be 0 to 1023, got -1"):
        runtime.bind_memory([-1])
