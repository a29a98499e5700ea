"""vLLM's CPU worker: installs our layers and sampler, sizes the cache, and tries the model out."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

# First, because it replaces parts of PyTorch that the rest of vLLM binds on import.
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
import psutil
import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info
from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from tilewright import runtime
from tilewright.integrations.vllm import experts, fused, latent, layers, lora, quantized, routing
from tilewright.integrations.vllm.sampler import Sampler

_logger = init_logger("vllm.tilewright")

# vLLM asks for allocators and thread pools that only its own kernels need.
logging.getLogger(CPUWorker.__module__).addFilter(lambda record: "LD_PRELOAD" not in record.msg)

_MISSING_OP = re.compile(r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'")


@contextmanager
def _naming_missing_ops() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if not (missing := _MISSING_OP.search(str(error))):
            raise
        raise NotImplementedError(
            f"this model needs the op {missing[1]}.{missing[2]}, which Tilewright does not have"
        ) from error


class Runner(StandaloneCPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.sampler is not None and self.vllm_config.watermark_config is None:
            self.sampler: Any = Sampler(self)
        lora.connect_routers(self.model)
        self._fuse()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.model.__dict__.pop("forward", None)
        super().reload_weights(*args, **kwargs)
        self._fuse()

    def on_target_weights_replaced(self) -> None:
        self._fuse()

    def _fuse(self) -> None:
        self.model.__dict__.pop("forward", None)
        if fused.can_fuse(self.model, self.vllm_config):
            self.model.forward = fused.FusedForward(self.model)

    @property
    def is_fused(self) -> bool:
        return "forward" in vars(self.model)


def _bind_threads(config: Any) -> None:
    """Holds the process to the cores that vLLM's settings give a worker, a thread to each."""
    for cores in OMPProcessManager(config).cpu_lists[:1]:
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # It has ended since.
                os.sched_setaffinity(thread.id, cores)
        torch.set_num_threads(len(cores))


class Worker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # Without multiprocessing this is the user's own process, which is not ours to bind.
        shares_process = vllm_config.parallel_config.distributed_executor_backend == "uni"
        if shares_process and envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            _bind_threads(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        layers.install()
        latent.install()
        quantized.install()
        experts.install()
        routing.install()
        super().init_device()
        self.model_runner = Runner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with _naming_missing_ops():
            super().load_model(*args, **kwargs)
        if self.rank == 0:
            _logger.info(
                "Tilewright %s is on, at %s; threads: %d; %s",
                version("tilewright"),
                runtime.active_isa(),
                runtime.thread_count(),
                "fused decoder layers" if self.model_runner.is_fused else "vLLM's layers",
            )

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            return self._default_cache_bytes()
        with _naming_missing_ops():
            return int(super().determine_available_memory())

    def _default_cache_bytes(self) -> int:
        """vLLM's default is nearly all of the machine, and fails if anything else is running."""
        available = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory
        size: int = available // (2 * self.parallel_config.local_world_size)
        _logger.info(
            "The KV cache takes %.1f GiB, half of the free memory. "
            "--kv-cache-memory-bytes sets it.",
            size / 2**30,
        )
        return size

    def compile_or_warm_up_model(self) -> Any:
        # A short prefill and decode reach every op now, and not in somebody's request.
        self.vllm_config.kernel_config.enable_jit_warmup = True
        with _naming_missing_ops():
            return super().compile_or_warm_up_model()
