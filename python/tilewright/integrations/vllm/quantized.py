"""Kernels for vLLM's quantised linear layers. Each only says what a layer's tensors mean.

vLLM's own for CPUs mostly need AMX, and some round activations that a checkpoint leaves alone.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.w8a8_utils import convert_to_channelwise
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from tilewright import ops
from tilewright.integrations.matrices import Codes, Int8Input, QuantizedMatrix
from tilewright.integrations.vllm.layers import PackedProduct

INTEGER_CODES: dict[Any, ops.WeightCode] = {
    scalar_types.uint4: "uint4",
    scalar_types.uint4b8: "uint4",
    scalar_types.uint8: "uint8",
    scalar_types.uint8b128: "uint8",
}


class _Kernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product: PackedProduct = layer.cpu_linear
        return product.matrix.product(x, bias)


class _WeightOnly(_Kernel):
    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        """Makes vLLM warn if the checkpoint asks for fp8 or fp4 activations."""


def _adopt(layer: Any, weight: Codes, int8_input: Int8Input | None = None) -> None:
    """Packs `weight`, and frees the parameters that it was a view of."""
    layer.cpu_linear = PackedProduct(QuantizedMatrix(weight.packed(), int8_input))
    if getattr(layer, "_cpu_skip_gemm_dispatch", False):  # Something else still reads them.
        return
    views = [each for each in (weight.codes, weight.scales, weight.zeros) if each is not None]
    owners = {view.untyped_storage().data_ptr() for view in views}
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if parameter.untyped_storage().data_ptr() in owners:
            replace_parameter(layer, name, parameter.data.new_empty(0))


def scales_of(parameter: Tensor) -> Tensor:
    is_exponent = parameter.dtype is torch.float8_e8m0fnu
    return parameter.data.view(torch.uint8) if is_exponent else parameter.data


class TilewrightIntegerKernel(_WeightOnly, linear.MPLinearKernel):
    """GPTQ, AWQ and compressed-tensors, which vLLM leaves as rows or as columns of words."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.weight_type not in INTEGER_CODES or config.act_type.itemsize == 1:
            return False, "it takes unsigned codes of 4 or 8 bits, and float activations"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        def by_channel(parameter: Any) -> Tensor:
            rows: Tensor = parameter.data.t() if parameter.output_dim else parameter.data
            return rows

        codes, scales, zeros = self._get_weight_params(layer)
        weight = Codes(
            by_channel(codes),
            by_channel(scales),
            by_channel(zeros) if self.config.zero_points else None,
            INTEGER_CODES[self.config.weight_type],
            group_size=max(self.config.group_size, 0),
        )
        _adopt(layer, weight)


class TilewrightInt8Kernel(_Kernel, linear.Int8LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales, scale, zero, _ = self._get_layer_params(layer)
        if not self.config.is_channelwise and len(layer.logical_widths) > 1:
            scales = convert_to_channelwise(scales, layer.logical_widths)
        int8_input = Int8Input(
            scale.data.max() if self.config.is_static_input_scheme else None,
            None if zero is None else zero.data.int(),
            None if self.config.input_symmetric else codes.data.sum(1, dtype=torch.int32),
        )
        _adopt(layer, Codes(codes.data, scales.data.flatten()), int8_input)


class TilewrightFp8Kernel(_WeightOnly, linear.Fp8LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        channels, inputs = self.config.weight_quant_key.scale.group_shape
        if channels > 0 and inputs > 0:
            inverse = getattr(layer, "weight_scale_inv", None)  # Only its name differs.
            scales = scales_of(layer.weight_scale if inverse is None else inverse)
            blocks = {"group_size": inputs, "channels_per_scale": channels}
            _adopt(layer, Codes(layer.weight.data, scales, code="e4m3", **blocks))
        else:
            scales = scales_of(layer.weight_scale).flatten()
            _adopt(layer, Codes(layer.weight.data.t(), scales, code="e4m3"))

    def apply_scaled_mm(self, **_: Any) -> Tensor:
        raise NotImplementedError("this kernel does not quantise its activations")


class TilewrightMxFp4Kernel(_WeightOnly, linear.MxFp4LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        scales = scales_of(layer.weight_scale)
        _adopt(layer, Codes(layer.weight.data, scales, code="e2m1", group_size=32))


class TilewrightNvFp4Kernel(_WeightOnly, linear.NvFp4LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        weight = Codes(layer.weight.data, layer.weight_scale.data, code="e2m1", group_size=16)
        _adopt(layer, weight._replace(global_scale=layer.weight_global_scale.data))


def _gptq_types(has_zp: bool | None = None, include_fp_type: bool = True) -> list[Any]:
    return [kind for kind in INTEGER_CODES if has_zp in (None, not kind.has_bias())]


def install() -> None:
    """Puts ours first. `register_linear_kernel` would put them last."""
    for table, kernel in [
        (linear._POSSIBLE_KERNELS, TilewrightIntegerKernel),
        (linear._POSSIBLE_INT8_KERNELS, TilewrightInt8Kernel),
        (linear._POSSIBLE_FP8_KERNELS, TilewrightFp8Kernel),
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, TilewrightFp8Kernel),
        (linear._POSSIBLE_WFP8A16_KERNELS, TilewrightFp8Kernel),
        (linear._POSSIBLE_MXFP4_KERNELS, TilewrightMxFp4Kernel),
        (linear._POSSIBLE_NVFP4_KERNELS, TilewrightNvFp4Kernel),
    ]:
        kernels = table.setdefault(PlatformEnum.CPU, [])
        if kernel not in kernels:
            kernels.insert(0, kernel)
    # Two choices bypass those tables: Marlin for weight-only NVFP4, and only 4 bits for GPTQ.
    linear.MarlinNvFp4LinearKernel = TilewrightNvFp4Kernel
    marlin_utils._query_cpu_marlin_supported_quant_types = _gptq_types
