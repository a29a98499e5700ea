"""vLLM's LoRA layers on our kernels. Each token names its adapter, or -1 for the base model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from tilewright import ops
from tilewright.integrations.experts import Experts
from tilewright.integrations.matrices import Matrix


def _rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _operand(x: Tensor, stack: Tensor) -> Tensor:
    """`--lora-dtype` can differ from the model's."""
    return x if x.dtype is stack.dtype else x.float()


def _expand(out: Tensor, x: Tensor, stack: Tensor, ids: Tensor) -> None:
    ops.grouped_linear(out, _operand(x, stack), stack, ids=ids, residual=out)


def _slices(y: Tensor, widths: Sequence[int], start: int = 0) -> Sequence[Tensor]:
    """Each view costs about as much as a small `add_lora`, so it makes as few as it can."""
    rows = y if y.ndim == 2 else y.view(-1, y.shape[-1])
    if rows.shape[1] != sum(widths):
        rows = rows[:, start : start + sum(widths)]
    return (rows,) if len(widths) == 1 else rows.split_with_sizes(widths, 1)


def _factors(shrinks: Sequence[Tensor], expands: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(a.squeeze(1), b.squeeze(1)) for a, b in zip(shrinks, expands, strict=True)]


class PunicaWrapper(PunicaWrapperBase):
    """Its stacks are `[adapters, 1, n, k]`."""

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[int | None], max_loras: int, *_: Any, **__: Any
    ) -> None:
        self._update_base_metadata(mapping, lora_index_to_id, max_loras)
        self.no_lora = not any(mapping.index_mapping)
        self._batch_ids: Tensor = self.token_lora_indices

    def _ids(self, rows: Tensor) -> Tensor:
        ids, count = self._batch_ids, rows.shape[0]
        return ids if ids.shape[0] == count else ids[:count]

    def add_products(
        self,
        y: Tensor,
        x: Tensor,
        factors: Sequence[tuple[Tensor, Tensor]],
        widths: Sequence[int],
        scale: float = 1.0,
    ) -> None:
        """A pair of `factors` for each slice of y."""
        dtype, ids = factors[0][0].dtype, self._ids(x)
        rows = x if x.dtype is dtype else x.to(dtype)
        for out, (shrink, expand) in zip(_slices(y, widths), factors, strict=True):
            ops.add_lora(out, rows, shrink, expand, ids, scale=scale)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        if not self.no_lora:
            factors = _factors(lora_a_stacked, lora_b_stacked)
            self.add_products(y, _rows(x), factors, output_slices, scale)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **_: Any,
    ) -> None:
        shrink, expand = lora_a_stacked.squeeze(1), lora_b_stacked.squeeze(1)
        width = min(y.shape[-1], expand.shape[1])  # The vocabulary may be padded on either side.
        (out,), rows = _slices(y, [width]), _rows(x).to(shrink.dtype)
        # Only the warm-up asks for a prompt's logits: with these adapters vLLM refuses that.
        ids = self.sampler_indices if len(self.sampler_indices) == len(rows) else self._ids(rows)
        ops.add_lora(out, rows, shrink, expand[:, :width], ids, scale=scale)

    def add_shrink(
        self,
        y: Sequence[Tensor],
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **_: Any,
    ) -> None:
        for out, stack in zip(y, lora_a_stacked, strict=True):
            rows = _operand(_rows(x), stack)
            ids = self._ids(rows)
            ops.grouped_linear(out.zero_(), rows, stack.squeeze(1), ids=ids, product_scale=scale)

    def add_expand(
        self,
        y: Tensor,
        x: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        outs = _slices(y, output_slices, offset_start)
        for out, rows, stack in zip(outs, x, lora_b_stacked, strict=True):
            _expand(out if add_inputs else out.zero_(), rows, stack.squeeze(1), self._ids(out))

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **_: Any
    ) -> None:
        self.add_expand(y, [x], [lora_b_stacked], [y.shape[-1]], add_inputs=add_inputs)

    def add_lora_grouped_linear(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor
    ) -> None:
        """Here x and y are `[tokens, groups, ·]`, and an adapter has a matrix for each group."""
        for group in range(x.shape[1]):
            shrink, expand = lora_a_stacked[:, group], lora_b_stacked[:, group]
            ops.add_lora(y[:, group], x[:, group].to(shrink.dtype), shrink, expand, self._ids(x))

    def apply_lora_full_linear(
        self,
        y: Tensor,
        x: Tensor,
        weight_stacked: Tensor,
        bias_stacked: Tensor,
        module_enabled: Tensor,
    ) -> None:
        """For adapters that replace a classifier whole."""
        ids = self.sampler_indices
        ids = ids.where(module_enabled[ids], -1)
        rows, stack = _operand(_rows(x), weight_stacked), weight_stacked.squeeze(1)
        ops.grouped_linear(y, rows, stack, ids=ids, bias=bias_stacked)


class AdaptedMatrix(Matrix):
    """The weights of one of vLLM's linear layers with LoRA, for a fused layer to call."""

    def __init__(self, base: Matrix, layer: Any) -> None:
        self.channels = base.channels
        self._base, self._punica = base, layer.punica_wrapper
        self._factors = _factors(layer.lora_a_stacked, layer.lora_b_stacked)
        self._widths = layer.output_slices

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        activation: ops.Activation = "identity",
        gate: ops.Gate = "none",
        residual: Tensor | None = None,
    ) -> None:
        if self._punica.no_lora:
            self._base.multiply(out, x, bias, activation, gate, residual)
        elif activation == "identity":
            self._base.multiply(out, x, bias, residual=residual)
            self._punica.add_products(out, x, self._factors, self._widths)
        else:
            assert residual is None
            ops.activate(out, self.product(x, bias), activation, gate)


def connect_routers(model: nn.Module) -> None:
    """vLLM gives an adapted router to the wrapper of an expert layer, which never calls it."""
    for module in model.modules():
        if isinstance(module, FusedMoEWithLoRA) and "gate" in module._modules:
            module.base_layer.gate = module.gate


def adapts_experts(context: Any) -> bool:
    """Whether an adapter in this batch has weights for the experts of `context`'s layer."""
    if context is None or context.punica_wrapper.no_lora:
        return False
    # `adapter_enabled` ends with a 0, which -1 finds.
    return bool(context.adapter_enabled[context.punica_wrapper.token_lora_indices].any())


def mix_adapted(
    experts: Experts,
    context: Any,
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    residual: Tensor | None = None,
) -> None:
    """`experts.mix` a step at a time, because adapters add to what goes into the activation."""
    if context.fully_sharded and context.tp_size > 1:
        raise NotImplementedError("Tilewright cannot adapt experts under --fully-sharded-loras")
    adapters = context.punica_wrapper.token_lora_indices[: len(x), None]
    adapted = (adapters >= 0) & (ids >= 0)

    def matrices(stack: Tensor) -> tuple[Tensor, Tensor]:
        """`stack` is `[adapters, experts, n, k]`, or has one matrix for all of the experts."""
        count = stack.shape[1]
        return stack.flatten(0, 1), (adapters * count + ids % count).where(adapted, -1)

    def add(into: Tensor, rows: Tensor, shrink: Tensor, expand: Tensor) -> None:
        inner = x.new_empty((*ids.shape, shrink.shape[2]), dtype=expand.dtype)
        stack, chosen = matrices(shrink)
        ops.grouped_linear(inner, _operand(rows, stack), stack, ids=chosen)
        _expand(into, inner, *matrices(expand))

    up, down = (x.new_zeros((*ids.shape, each.channels)) for each in (experts.up, experts.down))
    experts.up.multiply(up, x, ids)
    pairs = list(zip(context.w13_lora_a_stacked, context.w13_lora_b_stacked, strict=True))
    for index, pair in enumerate(pairs):
        if len(pairs) == 2 and experts.gating.gate == "interleaved":
            add(change := torch.zeros_like(up[..., index::2]), x, *pair)
            up[..., index::2] += change
        else:
            add(up.chunk(len(pairs), -1)[index], x, *pair)
    width = experts.up.channels // (1 if experts.gating.gate == "none" else 2)
    gated = x.new_empty((*ids.shape, width))
    ops.activate(gated, up, **experts.gating._asdict())
    experts.down.multiply(down, gated, ids)
    add(down, gated, context.w2_lora_a_stacked[0], context.w2_lora_b_stacked[0])
    positions = torch.arange(ids.numel()).view(ids.shape)
    mixed = out if residual is None else torch.empty_like(out)
    ops.combine_routes(mixed, down.flatten(0, 1), positions, weights)
    if residual is not None:
        torch.add(residual, mixed, out=out)
