"""ISA hints pick a kernel upstream. Here one layout serves every CPU, so they are only checked."""

_ISA_HINTS = ("amx", "vec", "vec16", "neon", "vxe", "rvv", "vsx")


def check_isa_hint(op: str, name: str, hint: str) -> None:
    if hint not in _ISA_HINTS:
        raise ValueError(f"{op}: `{name}` must be one of {', '.join(_ISA_HINTS)}, got {hint!r}")
