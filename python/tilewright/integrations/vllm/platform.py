"""vLLM's CPU platform, with our kernels, worker and defaults.

vLLM loads this in the middle of its own imports, so most of ours wait until they are needed.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

_PACKAGE = "tilewright.integrations.vllm"


class _UnnamedArchitecture(CpuPlatform):
    """What vLLM sets up for x86 in particular needs Triton and its own AMX kernels."""

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        return CpuArchEnum.OTHER


@contextmanager
def _latent_attention_hidden() -> Iterator[None]:
    """For its own kernel, vLLM would fix the block size and turn off chunks and prefix caching."""
    from vllm.config import ModelConfig

    use_mla, ModelConfig.use_mla = ModelConfig.use_mla, False
    try:
        yield
    finally:
        ModelConfig.use_mla = use_mla


class TilewrightPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor needs a C++ compiler at run time.

    @classmethod
    def import_kernels(cls) -> None:
        import tilewright.integrations.vllm.ops  # noqa: F401

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default

        if is_runtime_default(vllm_config.compilation_config.mode):
            vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # The other way of reloading weights needs them unpacked.
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{_PACKAGE}.worker.Worker"
        executor = parallel.distributed_executor_backend
        with _latent_attention_hidden():
            _UnnamedArchitecture.check_and_update_config(vllm_config)
        # vLLM gives even a lone worker a process, only to bind its threads. Ours binds its own,
        # which saves that process's memory, and two messages a step.
        if executor == "uni" and parallel.data_parallel_size == 1:
            parallel.distributed_executor_backend = executor

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        super().verify_quantization(quant)
        if quant.endswith("mxfp4"):  # Its own kernels take bf16 alone.
            import torch
            from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

            dtypes = [torch.bfloat16, torch.float16, torch.float32]
            Mxfp4Config.get_supported_act_dtypes = staticmethod(lambda: dtypes)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{_PACKAGE}.lora.PunicaWrapper"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            choose = _UnnamedArchitecture.get_attn_backend_cls
            return str(choose(selected_backend, attn_selector_config, num_heads))
        module = f"{_PACKAGE}.{'latent' if attn_selector_config.use_mla else 'attention'}"
        backend = import_module(module).Backend
        backend.check_request(selected_backend, attn_selector_config.kv_cache_dtype)
        return f"{module}.Backend"
