"""Classes for vLLM's expert layers. Each only says what a layer's tensors mean.

vLLM's own for CPUs pad their weights, need AMX for quantised ones, and take no LoRA.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.layers.quantization.utils import quant_utils

from tilewright import ops
from tilewright.integrations.experts import Experts, Gating, Stack
from tilewright.integrations.matrices import Codes
from tilewright.integrations.vllm import lora
from tilewright.integrations.vllm.quantized import INTEGER_CODES, scales_of

_ACTIVATIONS: dict[str, ops.Activation] = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh"}


def _gating(name: str, settings: Any) -> Gating:
    plain = name.removesuffix("_no_mul")
    if plain in _ACTIVATIONS and settings.clamp_limit is None:
        return Gating(_ACTIVATIONS[plain], "halves" if plain == name else "none")
    if name == "swigluoai":
        return Gating("swiglu_oai", "interleaved")
    if name == "swigluoai_uninterleave" and settings.beta == 1:
        return Gating("swiglu_oai", "halves", settings.alpha, settings.clamp_limit)
    raise NotImplementedError(
        f"Tilewright has no kernel for experts with the activation {name!r}, "
        f"clamped at {settings.clamp_limit}"
    )


class PackedExperts(LoRAExpertsMixin, cpu_moe.CPUUnquantizedExperts):
    """For unquantised weights. From its base it takes only the shapes of vLLM's workspaces."""

    x_code: ClassVar[ops.InputCode] = "none"

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._gating = _gating(moe_config.activation.value, self.activation_config)
        # The channels and inputs that share a scale, or 0 for all of them.
        self._scale_block = [max(size, 0) for size in quant_config._w1.shape or (0, 0)]

    @classmethod
    def _supports_grouped_gemm(cls, moe_config: Any) -> tuple[bool, None]:
        return True, None  # Of any size.

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return True  # `_gating` decides, and says why.

    def describe(self, layer: Any, codes: Tensor, scales: Any, zeros: Any) -> Codes:
        return Codes(codes, code="float")

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs the weights, and frees the parameters that held them."""

        def pack(codes: Any, scales: Any, zeros: Any, bias: Tensor | None) -> Stack:
            stack = Stack.from_codes(self.describe(layer, codes.data, scales, zeros), bias)
            for each in filter(torch.is_tensor, (codes, scales, zeros)):
                each.data = each.new_empty((len(each), 0, 0))  # vLLM still counts the experts.
            return stack

        up = pack(layer.w13_weight, self.w1_scale, self.w1_zp, self.w1_bias)
        down = pack(layer.w2_weight, self.w2_scale, self.w2_zp, self.w2_bias)
        self._packed = Experts(up, down, self._gating, self.x_code)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        ids = topk_ids if expert_map is None else expert_map[topk_ids].where(topk_ids >= 0, -1)
        weights = None if apply_router_weight_on_input else topk_weights  # vLLM has applied them.
        self.mix(output, hidden_states, ids, weights)

    @property
    def mix(self) -> Callable[..., None]:
        """For the batch that is running."""
        if lora.adapts_experts(self._lora_context):
            return partial(lora.mix_adapted, self._packed, self._lora_context)
        return self._packed.mix


class _WeightOnly(PackedExperts):
    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> None:
        """Makes vLLM warn if the checkpoint asks for fp8 or fp4 activations."""


class Fp8Experts(_WeightOnly):
    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key.dtype is torch.float8_e4m3fn

    def describe(self, layer: Any, codes: Tensor, scales: Any, zeros: Any) -> Codes:
        channels, inputs = self._scale_block
        if not (channels and inputs):
            return Codes(codes, scales.data.reshape(len(codes), -1), code="e4m3")
        weight = Codes(codes, scales_of(scales), code="e4m3")
        return weight._replace(group_size=inputs, channels_per_scale=channels)


class MxFp4Experts(_WeightOnly):
    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == quant_utils.kMxfp4Static)

    @staticmethod
    def prepare_mxfp4_weights(layer: Any, *arguments: Any) -> tuple[Any, ...]:
        return arguments[:6]  # The codes, scales and biases, as they are.

    def describe(self, layer: Any, codes: Tensor, scales: Any, zeros: Any) -> Codes:
        return Codes(codes, scales_of(scales), code="e2m1", group_size=32)


class _Integers(PackedExperts):
    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        """These checkpoints hold gpt-oss's gates in halves, where its activation interleaves."""
        return bool(activation.value != "swigluoai")


class Int8Experts(_Integers):
    x_code = "int8"

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        scheme = (quant_utils.kInt8StaticChannelSym, quant_utils.kInt8DynamicTokenSym)
        return (weight_key, activation_key) == scheme

    def describe(self, layer: Any, codes: Tensor, scales: Any, zeros: Any) -> Codes:
        return Codes(codes, scales.data.flatten(1))


class GroupedIntegerExperts(_Integers):
    """GPTQ, AWQ and compressed-tensors."""

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return weight_key.dtype in INTEGER_CODES and activation_key is None

    def describe(self, layer: Any, codes: Tensor, scales: Any, zeros: Any) -> Codes:
        is_awq = isinstance(layer.quant_method, auto_awq.AutoAWQMoEMethod)
        return Codes(
            codes,
            scales.data,
            zeros.data if zeros is not None and zeros.numel() else None,
            "uint4" if self.weight_quant_dtype == "int4" else "uint8",
            "awq" if is_awq else "rows",
            group_size=self._scale_block[1],
        )


def _keep_integers(config: Any, *tensors: Any) -> tuple[Any, ...]:
    """vLLM wants zeros for a CPU even if they are all the middle code, as GPTQ's must be."""
    up, down, up_scales, down_scales, *zeros, up_bias, down_bias = tensors
    if zeros[0] is None or isinstance(config, auto_gptq.AutoGPTQConfig):
        zeros = [up.new_empty((len(up), 0, 0)) for _ in zeros]
    return up, down, up_scales, down_scales, *zeros, up_bias, down_bias


def _select_unquantized(moe_config: Any) -> Any:
    """With LoRA, vLLM would consider nothing but Triton."""
    without_lora = copy.copy(moe_config)
    without_lora.is_lora_enabled = False
    return select_unquantized_moe_backend(without_lora)


def _set_up_unquantized(method: Any, layer: Any, **_: Tensor) -> None:
    """vLLM would not pack weights that are reloaded."""
    method._init_moe_kernel(layer)
    method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def install() -> None:
    """vLLM imports these names only when it builds a layer. It has a registry for fp8 alone."""
    cpu_moe.X86CPUUnquantizedExperts = PackedExperts
    cpu_moe.CPUExpertsFp8W8A8 = cpu_moe.CPUExpertsFp8 = Fp8Experts
    cpu_moe.CPUExpertsMxfp4 = MxFp4Experts
    cpu_moe.CPUExpertsInt8 = Int8Experts
    cpu_moe.CPUExpertsInt4 = GroupedIntegerExperts
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
    int_wna16._process_weights_cpu = _keep_integers
    unquantized.select_unquantized_moe_backend = _select_unquantized
    unquantized.UnquantizedFusedMoEMethod._setup_kernel = _set_up_unquantized
    for module in (auto_awq, auto_gptq):  # At sizes that Marlin lacks, they would turn to Triton.
        module.check_moe_marlin_supports_layer = lambda *_, **__: True
