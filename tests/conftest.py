import pytest
import torch
from hypothesis import HealthCheck, settings

from harness import CPU_LEVELS, Memory
from mirror import mirror_ops
from tilewright import runtime

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=1500, derandomize=False
)
settings.load_profile("quick")


def pytest_report_header():
    return f"levels: {', '.join(CPU_LEVELS)}; CUDA: {runtime.cuda_obstacle() or 'on'}"


@pytest.fixture(autouse=True)
def _fresh_state():
    """Seeds each test, and undoes its changes to the level and the thread count."""
    torch.manual_seed(0)
    isa, threads = runtime.active_isa(), torch.get_num_threads()
    yield
    runtime.set_isa(isa)
    torch.set_num_threads(threads)


@pytest.fixture(params=CPU_LEVELS)
def cpu(request):
    """Guarded memory, at each CPU level in turn."""
    runtime.set_isa(request.param)
    memory = Memory("cpu")
    yield memory
    memory.check_guards()


@pytest.fixture
def gpu():
    """Guarded memory on a Hopper GPU."""
    if obstacle := runtime.cuda_obstacle():
        pytest.skip(obstacle)
    memory = Memory("cuda")
    yield memory
    memory.check_guards()
    torch.cuda.synchronize()
    runtime.check_cuda_faults()


@pytest.fixture(params=[*CPU_LEVELS, "cuda"])
def anywhere(request, monkeypatch):
    """Guarded memory on the CPU, with ops that run at each CPU level and then on the GPU."""
    on_gpu = request.param.startswith("cuda")
    if on_gpu:
        request.getfixturevalue("gpu")
        mirror_ops(monkeypatch)
    else:
        runtime.set_isa(request.param)
    memory = Memory("cpu", request.param)
    yield memory
    memory.check_guards()


def pytest_itemcollected(item):
    """Marks the tests that need a GPU, for `-m gpu`."""
    back_end = item.callspec.params.get("anywhere", "") if hasattr(item, "callspec") else ""
    if "gpu" in item.fixturenames or back_end.startswith("cuda"):
        item.add_marker("gpu")
