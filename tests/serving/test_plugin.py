"""When the plugin steps in, and what it defines."""

import logging
import os

import pytest
import torch
import vllm.platforms
import vllm.version

from harness import run_python
from tilewright.integrations.vllm import platform_plugin


@pytest.fixture
def warnings(caplog):
    logger = logging.getLogger("vllm.tilewright")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("release", ["0.36.0", "0.36.2+cpu"])
def test_it_takes_the_cuda_wheel_and_a_cpu_build(monkeypatch, release):
    monkeypatch.setattr(vllm.version, "__version__", release)
    if release.endswith("cpu"):
        monkeypatch.setitem(vllm.platforms.builtin_platform_plugins, "cpu", lambda: "a.CpuPlatform")
    assert vllm.platforms.resolve_current_platform_cls_qualname().endswith(".TilewrightPlatform")


def test_it_leaves_a_gpu_host_alone(monkeypatch, warnings):
    monkeypatch.setitem(vllm.platforms.builtin_platform_plugins, "cuda", lambda: "a.CudaPlatform")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert vllm.platforms.resolve_current_platform_cls_qualname() == "a.CudaPlatform"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert "Tilewright is" not in warnings.text


@pytest.mark.parametrize("release", ["0.35.1", "0.37.0", "0.360.0"])
def test_another_release_is_told_which_one_works(monkeypatch, warnings, release):
    monkeypatch.setattr(vllm.version, "__version__", release)
    assert platform_plugin() is None
    assert f"it supports vLLM 0.36, and {release} is installed" in warnings.text


def test_a_mistyped_switch_is_named(monkeypatch, warnings):
    monkeypatch.setenv("TILEWRIGHT_VLLM", "off")
    assert platform_plugin() is None
    assert "TILEWRIGHT_VLLM must be 0 or 1, got 'off'" in warnings.text


def test_switched_off_it_loads_nothing():
    source = """
import sys
from vllm.platforms import current_platform
print("Tilewright" in type(current_platform).__name__, "tilewright._native" in sys.modules)
"""
    assert run_python(source, TILEWRIGHT_VLLM="0").endswith("False False")


def test_ops_take_the_releases_arguments():
    vllm.platforms.current_platform.import_kernels()
    vllm.platforms.current_platform.import_kernels()
    x, weight, out = torch.randn(3, 40), torch.randn(24, 40), torch.empty(3, 24)
    packed = torch.ops._C.convert_weight_packed(weight)
    torch.ops._C.weight_packed_linear(out, x, packed, None, True)
    torch.testing.assert_close(out, x @ weight.T)
    assert torch.equal(torch.ops._C.greedy_argmax(x), x.argmax(1))
