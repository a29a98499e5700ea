"""The quantised ops whose arguments differ from those of `tilewright.compat.vllm_cpu`."""

from collections.abc import Sequence

from torch import Tensor

from tilewright import ops
from tilewright.compat import vllm_cpu
from tilewright.compat._quantized import product
from tilewright.integrations.vllm.ops._table import Table

KERNELS = Table()


@KERNELS.op("(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None) -> ()")
def static_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, group_shape: Sequence[int] | None = None
) -> None:
    """A scale serves a block of `group_shape` rows and columns, where -1 is all of them."""
    rows, width = input.shape
    size = 0
    if scale.numel() != 1:
        if group_shape is None and scale.ndim != 2:
            raise ValueError("static_scaled_fp8_quant: a vector of scales needs a `group_shape`")
        tall, size = group_shape or (rows // len(scale), width // scale.shape[1])
        tall, size = (rows if tall < 0 else tall), (width if size < 0 else size)
        scale = scale.reshape(-(-rows // tall), 1, -1).expand(-1, tall, -1).flatten(0, 1)[:rows]
    ops.quantize(result[:rows], input, scale, static=True, group_size=size)


@KERNELS.op("(Tensor! result, Tensor input, Tensor! scale) -> ()")
def dynamic_scaled_fp8_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    ops.quantize(result[: len(input)], input, scale)


@KERNELS.op("(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub) -> ()")
def dynamic_per_token_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None
) -> None:
    rows = len(input)
    ops.quantize(
        result[:rows], input, scale[:rows], formula="divide", min_amax=1 / 512, max_amax=scale_ub
    )


@KERNELS.op("(Tensor mat1, Tensor mat2, Tensor scales2, Tensor? bias, bool is_vnni) -> Tensor")
def mxfp4_scaled_mm_cpu(
    mat1: Tensor, mat2: Tensor, scales2: Tensor, bias: Tensor | None, is_vnni: bool
) -> Tensor:
    options = {"format": "packed" if is_vnni else "rows", "code": "e2m1", "group_size": 32}
    return product(mat1, len(mat2), mat1.dtype, mat2, scales2, bias=bias, **options)


@KERNELS.op(
    "(Tensor input, Tensor q_weight, Tensor(a2!) output, Tensor scales, Tensor? zeros, "
    "Tensor? bias, SymInt pack_factor, str isa_hint) -> ()"
)
def cpu_gemm_wna16(
    input: Tensor,
    q_weight: Tensor,
    output: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    pack_factor: int,
    isa_hint: str,
) -> None:
    vllm_cpu.cpu_gemm_wna16(
        input, q_weight, output, scales, zeros, None, bias, pack_factor, isa_hint
    )
