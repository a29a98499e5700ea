"""What the CUDA back end owes an engine, beyond right results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from calls import (
    CONTIGUOUS,
    THREADED_ROWS,
    assert_same_tensors,
    called,
    each_op,
    example,
    on_gpu,
    passed,
    tensors_of,
)
from harness import refused
from tilewright import ops

pytestmark = pytest.mark.usefixtures("gpu")


def long_decode(rows=2):
    """Its keys are split among blocks, so it uses scratch memory."""
    torch.manual_seed(rows)
    caches = torch.randn(2, 600, 2, 16, 64).bfloat16()
    return on_gpu(
        {
            "out": torch.zeros(rows, 8, 64).bfloat16(),
            "query": torch.randn(rows, 8, 64).bfloat16(),
            "key_cache": caches[0],
            "value_cache": caches[1],
            "page_table": torch.randint(600, (rows, 500)),
            "query_starts": None,
            "key_counts": torch.full((rows,), 8000),
        }
    )


@each_op
@pytest.mark.parametrize("way", [ops, torch.ops.tilewright], ids=["ops", "torch.ops"])
def test_runs_on_the_callers_stream_without_waiting(way, op):
    source, arguments = (on_gpu(example(op)) for _ in range(2))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = called(op, on_gpu(example(op)))  # A first call loads kernels, and may wait.
        for tensor in tensors_of(arguments).values():
            tensor.view(torch.uint8).zero_()
        torch.cuda._sleep(200_000_000)
        for name, tensor in tensors_of(arguments).items():
            tensor.copy_(source[name])  # On any other stream, the op would run before this.
        getattr(way, op)(**passed(op, arguments))
    assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert_same_tensors(arguments, expected)


@each_op
def test_replays_in_a_graph_with_the_same_bits(op):
    source, arguments = (on_gpu(example(op, THREADED_ROWS)) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        called(op, arguments)
    assert_same_tensors(arguments, source)
    expected = called(op, on_gpu(example(op, THREADED_ROWS)))
    for _ in range(3):
        for name, tensor in tensors_of(arguments).items():
            tensor.copy_(source[name])
        graph.replay()
        assert_same_tensors(arguments, expected)


def test_a_graph_reads_new_lengths():
    arguments = long_decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.paged_attention(**arguments)
    for counts in ([0, 1], [17, 8000], [3000, 250]):
        arguments["key_counts"].copy_(torch.tensor(counts))
        graph.replay()
        fresh = arguments | {"out": torch.ones_like(arguments["out"])}
        assert_same_tensors(arguments, called("paged_attention", fresh))


def test_streams_threads_and_graphs_do_not_share_scratch():
    calls = [long_decode(rows) for rows in (1, 2, 3, 4)]
    expected = [called("paged_attention", long_decode(rows))["out"] for rows in (1, 2, 3, 4)]
    runs = [lambda each=each: ops.paged_attention(**each) for each in calls]
    for index in (0, 1):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            runs[index]()
        runs[index] = graph.replay

    def count_wrong(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # So that the launches pile up, and then overlap.
            wrong = 0
            for _ in range(100):
                runs[index]()
                wrong += (calls[index]["out"] != expected[index]).sum()
            return int(wrong)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_wrong, range(4))) == [0] * 4


def test_graphs_give_their_scratch_back():
    arguments = long_decode(64) | {"query": torch.randn(64, 128, 64, device="cuda").bfloat16()}
    arguments["out"] = torch.empty_like(arguments["query"])
    free = torch.cuda.mem_get_info()[0]
    for _ in range(1000):  # Each takes 8 MiB.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            ops.paged_attention(**arguments)
            graph.capture_end()
        del graph
    assert free - torch.cuda.mem_get_info()[0] < 4 << 30


def test_a_kernel_sees_what_the_one_before_it_wrote():
    """Kernels start before their predecessors end. Here each reads the rows written last."""
    rows = torch.arange(3000.0, device="cuda").repeat_interleave(512).view(3000, 512)
    buffers = [rows.clone(), torch.empty_like(rows)]
    order = torch.arange(3000, device="cuda").flip(0).roll(1)[torch.arange(3000).roll(7)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(101):
            ops.gather_packed_rows(buffers[1 - step % 2], buffers[step % 2], order)
    graph.replay()
    for _ in range(101):
        rows = rows[order]
    assert torch.equal(buffers[1], rows)


def test_mixed_devices_are_refused(gpu):
    x, out = gpu.random((2, 8), torch.float32), gpu.poisoned((2, 8), torch.float32)
    with refused("`weight` must be on cuda:0 like `x`, got cpu", out):
        ops.rms_norm(out, x, torch.ones(8))


@each_op
def test_rows_past_2_to_the_31_elements(op):
    arguments = on_gpu(example(op, 40))
    stride = 2**31 // 39 // 64 * 64 + 64
    pool, used = torch.empty(40 * stride * 4, dtype=torch.uint8, device="cuda"), 0
    for name, tensor in tensors_of(arguments).items():
        if name not in CONTIGUOUS.get(op, ()) and 1 < len(tensor) <= 40:
            rows = pool.view(40, -1)[: len(tensor), used : used + tensor[0].nbytes]
            arguments[name] = rows.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            used += 2**20
    expected = called(op, on_gpu(example(op, 40)))
    for name, tensor in tensors_of(called(op, arguments)).items():
        torch.testing.assert_close(tensor.float(), expected[name].float(), rtol=2**-7, atol=1e-3)
