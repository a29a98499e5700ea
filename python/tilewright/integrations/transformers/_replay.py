"""Replays a decode step's kernels as one CUDA graph. Launching them takes longer than they run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class StepReplay:
    """Records a step once it has come twice in a row, and from then on replays it."""

    def __init__(self) -> None:
        self._key: object = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._tensors: Sequence[Tensor] = ()
        self._scratch: object = None

    def __reduce__(self) -> tuple[type["StepReplay"], tuple[()]]:
        return StepReplay, ()  # A copy of a cache has other addresses.

    def run(
        self, key: object, launch: Callable[[], None], tensors: Sequence[Tensor], scratch: object
    ) -> None:
        """Has the effect of `launch()`, which reads `tensors` and updates the first of them.

        `scratch` owns the memory that `launch` works in. Whatever else it touches must be the same
        while `key` is.
        """
        key = key, [each.shape for each in tensors], torch.is_inference_mode_enabled()
        if key != self._key:
            self._key, self._graph, self._tensors, self._scratch = key, None, (), None
            launch()
        elif self._graph is None:
            self._graph = _record(launch, tensors[0].device)
            self._tensors, self._scratch = tensors, scratch
            self._graph.replay()
        else:
            for recorded, given in zip(self._tensors, tensors, strict=True):
                recorded.copy_(given)
            self._graph.replay()
            tensors[0].copy_(self._tensors[0])


def _record(launch: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Without `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph
