"""Makes transformers' own modules around the fused layers refuse what no longer works."""

from functools import cache, partial
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from tilewright.integrations.transformers._modules import InferenceOnly, refuse

PADDING_MASK = "tilewright_padding"
"""A key under which a mask passes, untouched, through a model that would otherwise expand it."""


def _refuse_call(action: str, *_: Any, **__: Any) -> NoReturn:
    refuse(action)


class Guarded(InferenceOnly):
    """transformers starts on these, or writes files, before it reaches a module that objects."""

    save_pretrained = push_to_hub = staticmethod(partial(_refuse_call, "be saved"))
    resize_token_embeddings = staticmethod(partial(_refuse_call, "change its vocabulary"))
    gradient_checkpointing_enable = staticmethod(partial(_refuse_call, "be trained"))
    tie_weights = staticmethod(partial(_refuse_call, "tie its weights"))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # pickle cannot name this class. This lets it reach the weights, which say why they refuse.
        return _blank, (type(self).__bases__[1],), vars(self)


@cache
def _guarded(kind: type) -> type[nn.Module]:
    # transformers finds much by a class's name and module.
    return type(kind.__name__, (Guarded, kind), {"__module__": kind.__module__})


def _blank(kind: type) -> nn.Module:
    return object.__new__(_guarded(kind))


def guard(module: Any, weight: Tensor) -> None:
    """By a subclass: methods set on an instance refer to it, so `del` would not free it."""
    kind: type = type(module)
    module.__class__ = _guarded(kind)
    module._dtype, module._device = weight.dtype, weight.device


def forbid_hooks(module: Any) -> None:
    """For a module that is no longer called, or no longer returns its result."""

    def refuse_hook(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "an accelerated model cannot run hooks on its layers or final norm; "
            "pass `output_hidden_states=True` to see their results"
        )

    module.register_forward_hook = module.register_forward_pre_hook = refuse_hook


def check_last_column(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Hooks a model that generates. Padding has no logits, so no token can be drawn from it."""
    mask, kept = kwargs.get("attention_mask"), kwargs.get("logits_to_keep")
    if isinstance(mask, Tensor) and mask.ndim == 2 and isinstance(kept, int) and kept == 1:
        ends_real = mask[:, -1:].all(1)
        # A row can be all padding so far when its prompt comes in chunks.
        if not ends_real.all() and mask[~ends_real].any():
            raise ValueError(
                "an accelerated model cannot generate from a row that ends in padding; "
                'pad on the left (`padding_side="left"`)'
            )


def text_only(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Hooks the model that puts Gemma 3's vision tower in front of its decoder."""
    types = kwargs.get("token_type_ids")
    images = kwargs.get("pixel_values") is not None or kwargs.get("mm_encoder_outputs")
    if images or (len(args) > 1 and args[1] is not None) or (types is not None and types.any()):
        raise ValueError("an accelerated Gemma 3 takes text only, not images")
    if len(args) > 2:
        raise ValueError("an accelerated Gemma 3 takes all but `input_ids` by keyword")
    return args, {**kwargs, "attention_mask": {PADDING_MASK: kwargs.get("attention_mask")}}
