"""Makes `tilewright.ops.NAME` and `torch.ops.tilewright.NAME` from one annotated signature."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Annotated, Any, Literal, ParamSpec, cast, get_args, get_origin

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from tilewright import _native

Written = Annotated[Tensor, "written"]
"""A tensor that the op writes."""

WrittenList = Annotated[list[Tensor], "written"]
"""A list of them."""

_Parameters = ParamSpec("_Parameters")
_Fault = tuple[type[Exception], str, object]  # What to raise, what was expected and what came.
_MAX_RANK = 8
_META = torch.device("meta")
_SCALARS: dict[Any, tuple[str, type]] = {
    bool: ("bool", numbers.Integral),
    int: ("int", numbers.Integral),
    float: ("float", numbers.Real),
}

# Source, as in `dataclasses`: binding `*args` and `**kwargs` would take longer than a small op.
# A direct call is invisible to Dynamo, so it is given the registered op instead.
# PyTorch hands its thread count to a new thread's OpenMP state only when that thread asks for it.
_TEMPLATE = """
def kernel({positional}):
    get_num_threads()
    try:
        native({names})
    except (TypeError, BufferError, RuntimeError, OverflowError):
        explain({names})
        raise

def {name}({declared}):
    if is_compiling():
        return registered({names})
    get_num_threads()
    try:
        native({names})
    except (TypeError, BufferError, RuntimeError, OverflowError):
        explain({names})
        raise
"""

_torch_library = torch.library.Library("tilewright", "DEF")


class _Parameter:
    """What an annotation means to Python, to PyTorch and to a caller who got it wrong."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        self.name = parameter.name
        self.default = parameter.default
        self.keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        alternatives = get_args(parameter.annotation)
        self.optional = type(None) in alternatives
        self.type = alternatives[0] if self.optional else parameter.annotation
        self.choices = get_args(self.type) if get_origin(self.type) is Literal else ()
        self.is_list = self.type in (WrittenList, list[Tensor])

    @property
    def default_text(self) -> str:
        return "" if self.default is inspect.Parameter.empty else f"={self.default!r}"

    def schema(self, index: int) -> str:
        if self.type == Written:
            kind = f"Tensor(a{index}!)"
        elif self.type is Tensor:
            kind = "Tensor"
        elif self.is_list:
            kind = f"Tensor(a{index}!)[]" if self.type == WrittenList else "Tensor[]"
        else:
            kind = "str" if self.choices else _SCALARS[self.type][0]
        return f"{kind}{'?' if self.optional else ''} {self.name}{self.default_text}"

    def fault(self, value: Any) -> _Fault | None:
        """Why the native function cannot take `value`, if it cannot."""
        if value is None and self.optional:
            return None
        if self.choices:
            if isinstance(value, str) and value in self.choices:
                return None
            got = repr(value) if isinstance(value, str) else _type_name(value)
            return ValueError, f"be one of {', '.join(self.choices)}", got
        if self.is_list:
            if not isinstance(value, list | tuple):
                return TypeError, "be a list of tensors", _type_name(value)
            return next(filter(None, map(_tensor_fault, value)), None)
        if self.type not in _SCALARS:
            return _tensor_fault(value)
        if not isinstance(value, _SCALARS[self.type][1]):
            return TypeError, f"be {self.type.__name__}", _type_name(value)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return ValueError, "fit in 64 bits", value
        return None


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def _tensor_fault(value: Any) -> _Fault | None:
    if not hasattr(value, "__dlpack__"):
        return TypeError, "be a tensor", _type_name(value)
    if isinstance(value, Tensor):
        if not (value.is_cpu or value.is_cuda):
            return ValueError, "be on the CPU or a CUDA device", value.device
        if value.is_nested or value.layout is not torch.strided:
            return ValueError, "be dense", "a nested tensor" if value.is_nested else value.layout
    if getattr(value, "ndim", 0) > _MAX_RANK:
        return ValueError, f"have at most {_MAX_RANK} dimensions", value.ndim
    try:
        to_dlpack(value) if isinstance(value, Tensor) else value.__dlpack__()
    except (BufferError, RuntimeError) as error:
        return ValueError, "be memory that DLPack can share", repr(str(error).partition("\n")[0])
    return None


def op(definition: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Give a signature its body: the native function of the same name.

    The parameters are those of the C++ function and then the fields of its options, in order.
    """
    name = definition.__name__
    parameters = [_Parameter(each) for each in inspect.signature(definition).parameters.values()]
    schema = ", ".join(parameter.schema(i) for i, parameter in enumerate(parameters))
    _torch_library.define(f"{name}({schema}) -> ()")

    takes_lists = any(parameter.is_list for parameter in parameters)

    def explain(*values: object) -> None:
        for parameter, value in zip(parameters, values, strict=True):
            if fault := parameter.fault(value):
                error, expected, got = fault
                raise error(f"{name}: `{parameter.name}` must {expected}, got {got}") from None

    def fake(*values: object) -> None:
        # One meta tensor brings a call here, and real outputs would silently stay unwritten.
        given = zip(parameters, values, strict=False)  # PyTorch leaves out trailing defaults.
        devices = [
            (each.name, tensor.device)
            for each, value in given
            for tensor in (value if isinstance(value, list | tuple) else [value])
            if isinstance(tensor, Tensor)
        ]
        first, expected = devices[0]
        for other, device in devices:
            # Ops on lists of caches work between the host and a GPU.
            if device != expected and not (takes_lists and _META not in (device, expected)):
                raise ValueError(
                    f"{name}: `{other}` must be on {expected} like `{first}`, got {device}"
                )

    positional = [parameter.name + parameter.default_text for parameter in parameters]
    declared = positional.copy()
    if parameters[-1].keyword_only:
        declared.insert(sum(not parameter.keyword_only for parameter in parameters), "*")
    # No `__name__`: some releases of Dynamo would look these names up in the module of that name.
    namespace = {
        "native": _native.function(name),
        "registered": getattr(torch.ops.tilewright, name).default,
        "is_compiling": torch.compiler.is_compiling,
        "get_num_threads": torch.get_num_threads,
        "explain": explain,
    }
    source = _TEMPLATE.format(
        name=name,
        names=", ".join(parameter.name for parameter in parameters),
        positional=", ".join(positional),
        declared=", ".join(declared),
    )
    exec(compile(source, f"<tilewright.ops.{name}>", "exec"), namespace)

    _torch_library.impl(name, namespace["kernel"], "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", fake, lib=_torch_library)
    return cast("Callable[_Parameters, None]", functools.wraps(definition)(namespace[name]))
