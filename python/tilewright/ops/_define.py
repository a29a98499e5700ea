"""Makes `tilewright.ops.NAME` and `torch.ops.tilewright.NAME` from one annotated signature."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Annotated, Any, Literal, ParamSpec, cast, get_args, get_origin

import torch
from torch import Tensor

from tilewright import _native

Written = Annotated[Tensor, "written"]
"""A tensor that the op writes."""

_Parameters = ParamSpec("_Parameters")
_MAX_RANK = 8
_SCALARS: dict[Any, tuple[str, type]] = {
    bool: ("bool", numbers.Integral),
    int: ("int", numbers.Integral),
    float: ("float", numbers.Real),
}

# Source, as in `dataclasses`: binding `*args` and `**kwargs` would take longer than a small op.
# A direct call is invisible to Dynamo, so it is given the registered op instead.
_TEMPLATE = """
def kernel({positional}):
    try:
        native({names})
    except (TypeError, BufferError, RuntimeError, OverflowError):
        explain({names})
        raise

def {name}({declared}):
    if is_compiling():
        return registered({names})
    try:
        native({names})
    except (TypeError, BufferError, RuntimeError, OverflowError):
        explain({names})
        raise
"""

_torch_library = torch.library.Library("tilewright", "DEF")


class _Parameter:
    """What a parameter's annotation means to Python, to PyTorch and to a caller who got it wrong."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        self.name = parameter.name
        self.default = parameter.default
        self.keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        alternatives = get_args(parameter.annotation)
        self.optional = type(None) in alternatives
        self.type = alternatives[0] if self.optional else parameter.annotation
        self.choices = get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def default_text(self) -> str:
        return "" if self.default is inspect.Parameter.empty else f"={self.default!r}"

    def schema(self, index: int) -> str:
        if self.type == Written:
            kind = f"Tensor(a{index}!)"
        elif self.type is Tensor:
            kind = "Tensor"
        else:
            kind = "str" if self.choices else _SCALARS[self.type][0]
        return f"{kind}{'?' if self.optional else ''} {self.name}{self.default_text}"

    def check(self, op: str, value: object) -> None:
        def error(kind: type[Exception], expected: str, got: object) -> Exception:
            return kind(f"{op}: `{self.name}` must {expected}, got {got}")

        if value is None and self.optional:
            return
        if self.choices:
            if not isinstance(value, str) or value not in self.choices:
                raise error(
                    ValueError, f"be one of {', '.join(self.choices)}", repr(value)
                ) from None
        elif self.type in _SCALARS:
            if not isinstance(value, _SCALARS[self.type][1]):
                raise error(TypeError, f"be {self.type.__name__}", type(value).__name__) from None
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise error(ValueError, "fit in 64 bits", value) from None
        elif not hasattr(value, "__dlpack__"):
            raise error(TypeError, "be a tensor", type(value).__name__) from None
        elif isinstance(value, Tensor):
            if not (value.is_cpu or value.is_cuda):
                raise error(ValueError, "be on the CPU or a CUDA device", value.device) from None
            if value.layout is not torch.strided:
                raise error(ValueError, "be dense", value.layout) from None
            if value.ndim > _MAX_RANK:
                raise error(
                    ValueError, f"have at most {_MAX_RANK} dimensions", value.ndim
                ) from None


def op(definition: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Give a signature its body: the native function of the same name.

    The parameters are those of the C++ function and then the fields of its options, in order.
    """
    name = definition.__name__
    parameters = [_Parameter(each) for each in inspect.signature(definition).parameters.values()]
    schema = ", ".join(parameter.schema(i) for i, parameter in enumerate(parameters))
    _torch_library.define(f"{name}({schema}) -> ()")

    def explain(*values: object) -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.check(name, value)

    positional = [parameter.name + parameter.default_text for parameter in parameters]
    declared = positional.copy()
    if parameters[-1].keyword_only:
        declared.insert(sum(not parameter.keyword_only for parameter in parameters), "*")
    namespace = {
        "__name__": definition.__module__,
        "native": _native.function(name),
        "registered": getattr(torch.ops.tilewright, name).default,
        "is_compiling": torch.compiler.is_compiling,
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
    torch.library.register_fake(f"tilewright::{name}", lambda *_, **__: None, lib=_torch_library)
    return cast("Callable[_Parameters, None]", functools.wraps(definition)(namespace[name]))
