"""Holds PyTorch to the CPU level that `TILEWRIGHT_ISA` allows us. Call before importing it."""

import os

_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
_SETTINGS = {
    "avx2": ("avx2", "AVX2", "AVX2"),
    "avx512": ("avx512", "AVX512_CORE_VNNI", "AVX512_E1"),
    "avx512_bf16": ("avx512", "AVX512_CORE_BF16", "AVX512_E2"),
}


def match_isa_cap() -> None:
    settings = _SETTINGS.get(os.environ.get("TILEWRIGHT_ISA", ""), ())
    for variable, setting in zip(_VARIABLES, settings, strict=False):
        os.environ.setdefault(variable, setting)
