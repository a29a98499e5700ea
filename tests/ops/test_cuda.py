"""What the CUDA back end owes an engine, beyond right results."""

import pytest
import torch

import references
from harness import assert_rounded, is_poison, refused
from tilewright import ops

each_way_in = pytest.mark.parametrize(
    "rms_norm", [ops.rms_norm, torch.ops.tilewright.rms_norm], ids=["ops", "torch.ops"]
)


@each_way_in
def test_runs_on_the_callers_stream(gpu, rms_norm):
    source = gpu.random((64, 4096), torch.bfloat16)
    x, out = gpu.poisoned(source.shape, source.dtype), gpu.poisoned(source.shape, source.dtype)
    rms_norm(out.clone(), source)  # Loading a kernel waits for the whole device.
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        x.copy_(source)  # On any other stream, the norm would run before this.
        rms_norm(out, x)
    assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert_rounded(out, references.rms_norm(source)[0])


@each_way_in
def test_replays_in_a_graph(gpu, rms_norm):
    x, weight = gpu.random((9, 576), torch.float16), gpu.random((576,), torch.float16)
    out = gpu.poisoned(x.shape, x.dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rms_norm(out, x, weight)
    assert is_poison(out), "the kernel ran instead of being captured"
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_rounded(out, references.rms_norm(x, weight)[0])


@pytest.mark.usefixtures("gpu")
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16, device="cuda")
    expected = references.rms_norm(x[-4:].normal_())[0]
    ops.rms_norm(x, x)
    assert_rounded(x[-4:], expected)


def test_mixed_devices_are_refused(gpu):
    x, out = gpu.random((2, 8), torch.float32), gpu.poisoned((2, 8), torch.float32)
    with refused("`weight` must be on cuda:0 like `x`, got cpu", out):
        ops.rms_norm(out, x, torch.ones(8))


def test_an_op_without_a_cuda_kernel_says_so(gpu):
    x, out = gpu.random((2, 8), torch.float32), gpu.poisoned((2, 8), torch.float32)
    with refused("activate: this op takes CPU tensors only", out):
        ops.activate(out, x, "silu")
