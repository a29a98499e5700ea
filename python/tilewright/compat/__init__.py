"""Other op layers' names, argument orders and defaults, as thin adapters onto `tilewright.ops`."""

from tilewright.compat import flashinfer, sglang, vllm_ascend, vllm_classic, vllm_cpu

__all__ = ["flashinfer", "sglang", "vllm_ascend", "vllm_classic", "vllm_cpu"]
