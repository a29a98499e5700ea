"""Ways to time a call. Each warms it up, and returns what times one more turn of it."""

import time
from collections.abc import Callable

import torch

from tilewright.bench.case import Call

Turn = Callable[[], float]
"""Returns the seconds for one call."""

_TURN_SECONDS = 0.03
_GRAPH_CALLS = 48  # Enough to hide the graph's own launch, and to rotate through operands.


def wall_time(call: Call, finish: Call = lambda: None) -> Turn:
    repeats = 1

    def turn() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        return (time.perf_counter() - start) / repeats

    turn()
    while turn() * repeats < _TURN_SECONDS / 2:
        repeats *= 2
    return turn


def gpu_wall_time(call: Call) -> Turn:
    return wall_time(call, torch.cuda.synchronize)


def replays(call: Call) -> Turn:
    """The GPU's time, from a CUDA graph of many calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(run: Call) -> float:
        run()  # The GPU is then busy while the host queues what is timed.
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    calls = min(int(_TURN_SECONDS / 6 / seconds(call)) + 1, _GRAPH_CALLS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return lambda: seconds(graph.replay) / calls
