"""Where the process's memory lives."""

import warnings

from tilewright import runtime


def init_cpu_memory_env(node_ids: list[int]) -> None:
    """See `runtime.bind_memory`. If the OS refuses, this only warns."""
    try:
        runtime.bind_memory(node_ids)
    except OSError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=2)
