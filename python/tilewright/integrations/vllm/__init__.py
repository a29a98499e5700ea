"""A platform plugin that makes vLLM's wheel a CPU server. vLLM finds it by its entry point."""

import os

SUPPORTED_RELEASE = "0.36"
"""Each release changes the ops and the worker that the plugin stands in for."""

_PLATFORM = "tilewright.integrations.vllm.platform.TilewrightPlatform"


def platform_plugin() -> str | None:
    """The platform's class name, or None to leave vLLM as it is."""
    switch = os.environ.get("TILEWRIGHT_VLLM") or "1"
    if switch == "0":
        return None
    from vllm.logger import init_logger
    from vllm.version import __version__ as installed

    from tilewright import runtime

    if _has_accelerator():
        return None
    try:
        if switch != "1":
            raise ValueError(f"TILEWRIGHT_VLLM must be 0 or 1, got {switch!r}")
        if not installed.startswith(f"{SUPPORTED_RELEASE}."):
            raise ValueError(f"it supports vLLM {SUPPORTED_RELEASE}, and {installed} is installed")
        runtime.active_isa()
    except (ValueError, RuntimeError) as error:  # vLLM would bury it in a traceback.
        init_logger("vllm.tilewright").warning_once("Tilewright is off: %s", str(error))
        return None
    # Both hide every GPU, but vLLM takes the empty one as a promise that Triton will have a GPU.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return _PLATFORM


def _has_accelerator() -> bool:
    """Whether vLLM has another device to run on, by a platform of its own or another plugin's."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    for name, detect in (
        builtin_platform_plugins | load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    ).items():
        try:
            if name != "cpu" and detect is not platform_plugin and detect() is not None:
                return True
        except Exception:  # As in vLLM, a probe that fails has found nothing.
            continue
    return False
