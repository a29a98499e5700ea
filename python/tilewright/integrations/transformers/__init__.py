"""Runs transformers' decoder models on the kernels. `tilewright.accelerate` is the way in."""

from tilewright.integrations.transformers._convert import check_config, convert

__all__ = ["check_config", "convert"]
