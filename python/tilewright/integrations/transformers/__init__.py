"""Runs transformers' decoder models on the kernels. `tilewright.accelerate` is the way in."""

from tilewright.integrations.transformers._checks import check_config
from tilewright.integrations.transformers._convert import convert

__all__ = ["check_config", "convert"]
