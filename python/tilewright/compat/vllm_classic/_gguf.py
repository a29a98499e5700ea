"""GGUF's blocks, by ggml's type ids."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import product, to_int8

GGML_CODES: dict[int, ops.WeightCode] = {
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    10: "q2_k",
    11: "q3_k",
    12: "q4_k",
    13: "q5_k",
    14: "q6_k",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    19: "iq1_s",
    20: "iq4_nl",
    21: "iq3_s",
    22: "iq2_s",
    23: "iq4_xs",
    29: "iq1_m",
}
_X_GROUP = 32


def _code(op: str, quant_type: int) -> ops.WeightCode:
    if quant_type not in GGML_CODES:
        ids = ", ".join(map(str, GGML_CODES))
        raise ValueError(f"{op}: `quant_type` must be one of {ids}, got {quant_type}")
    return GGML_CODES[quant_type]


def _multiply(op: str, blocks: Tensor, x: Tensor, quant_type: int, channels: int) -> Tensor:
    code = _code(op, quant_type)
    if not x.is_cpu or x.shape[-1] % _X_GROUP:  # The op itself refuses a partial block.
        return product(x, channels, x.dtype, blocks, code=code)
    codes, scales = to_int8(x, x.shape[-1] // _X_GROUP)
    return product(codes, channels, x.dtype, blocks, code=code, x_scales=scales)


def ggml_dequantize(W: Tensor, quant_type: int, m: int, n: int) -> Tensor:  # noqa: N803
    """The f16 `[m, n]` weight."""
    out = W.new_empty((m, n), dtype=torch.float16)
    ops.dequantize_weight(out, W, code=_code("ggml_dequantize", quant_type))
    return out


def ggml_mul_mat_vec_a8(W: Tensor, X: Tensor, quant_type: int, row: int) -> Tensor:  # noqa: N803
    """As `ggml_mul_mat_a8`."""
    return _multiply("ggml_mul_mat_vec_a8", W, X, quant_type, row)


def ggml_mul_mat_a8(W: Tensor, X: Tensor, quant_type: int, row: int) -> Tensor:  # noqa: N803
    """X · Wᵀ, with `row` columns. On a CPU, X is rounded to int8 in groups of 32, as ggml does."""
    return _multiply("ggml_mul_mat_a8", W, X, quant_type, row)
