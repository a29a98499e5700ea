"""LLM inference kernels for CPUs and Hopper GPUs.

`tilewright.ops` has the kernels, `tilewright.compat` other libraries' names for them, and
`tilewright.accelerate` moves a transformers model onto them.
"""

from importlib import import_module
from os import PathLike, fspath
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tilewright import compat, ops, runtime
    from tilewright.integrations.matrices import Weights

__all__ = ["accelerate", "compat", "from_pretrained", "ops", "runtime"]

_Model = TypeVar("_Model", bound="nn.Module")


def accelerate(model: _Model, weights: "Weights | None" = None) -> _Model:
    """Move a transformers model onto Tilewright's kernels, in place, and return it.

    `weights` quantises its linear layers to "int8", "fp8" or "int4". Activations keep their dtype.

    The model can then only run inference, on the device and in the dtype that it has now.
    `model.tilewright.left_alone` names the parts that still run in PyTorch. If the model is not
    supported, this raises `ValueError` and changes nothing.
    """
    from tilewright.integrations.transformers import convert

    convert(model, weights)
    return model


def from_pretrained(
    name: str | PathLike[str],
    *,
    dtype: "str | torch.dtype" = "auto",
    device: "str | torch.device" = "cpu",
    weights: "Weights | None" = None,
) -> Any:
    """Load a causal language model from a Hugging Face name or a folder, and `accelerate` it.

    Unlike transformers' own loader, this keeps the experts of a gpt-oss checkpoint in MXFP4.
    """
    from tilewright.integrations.transformers.loading import load_model

    return load_model(fspath(name), dtype, device, weights)


def __getattr__(name: str) -> ModuleType:
    # On first use, because importing PyTorch takes a second that `tilewright --help` should not.
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
