"""vLLM's CPU attention back end, without the limits of its own kernels."""

from typing import Any

from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")

# This picks a kernel that we do not use, and refuses fp8 on AVX2 or with some head sizes.
cpu_attn._get_attn_isa = lambda *_, **__: "vec"


class Backend(cpu_attn.CPUAttentionBackend):
    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype is None or kv_cache_dtype in _CACHE_DTYPES

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @classmethod
    def check_request(cls, backend: Any, kv_cache_dtype: str | None) -> None:
        if backend not in (None, AttentionBackendEnum.CPU_ATTN):
            raise ValueError(
                f"on a CPU the attention back end must be CPU_ATTN, got {backend.name}"
            )
        if not cls.supports_kv_cache_dtype(kv_cache_dtype):
            raise ValueError(
                f"--kv-cache-dtype must be one of {', '.join(_CACHE_DTYPES)}, got {kv_cache_dtype}"
            )
