"""The products around latent attention. NZ arrays are the native ops' strips, read in place."""

import torch
from torch import Tensor

from tilewright import ops
from tilewright.compat.vllm_ascend._layouts import require

_NZ_BLOCK, _STRIP_BYTES = 128, 32
_QUANT_MODES = ("per_tensor_quant_asymm", "per_token_quant_symm", "no_quant")
_CACHE_MODES = ("krope_ctkv", "nzcache", "int8_nzcache")
_MATMUL_MODES = ("per_channel_symm", "per_channel_asymm", "per_token_symm")
_OP = "mla_preprocess"


def _mode(op: str, name: str, given: str | None, default: str, choices: tuple[str, ...]) -> str:
    mode = default if given is None else given
    require(op, mode in choices, name, f"be one of {', '.join(choices)}", mode)
    return mode


def batch_matmul_transpose(
    tensor_a: Tensor,
    tensor_b: Tensor,
    tensor_c: Tensor,
    format_mode: str | None = None,
    quant_mode: str | None = None,
) -> None:
    """tensor_c[m, h] = tensor_a[m, h] · tensor_b[h]. `quant_mode` has no effect."""
    op = "batch_matmul_transpose"
    _mode(op, "quant_mode", quant_mode, _MATMUL_MODES[0], _MATMUL_MODES)
    rank = 4 if _mode(op, "format_mode", format_mode, "ND", ("ND", "NZ")) == "NZ" else 3
    require(op, tensor_b.ndim == rank, "tensor_b", f"have {rank} dimensions", tensor_b.shape)
    ops.head_linear(tensor_c, tensor_a, tensor_b)


def _weight(name: str, weight: Tensor, is_int8: bool) -> Tensor:
    require(_OP, weight.ndim == 4 and len(weight) == 1, name, "be [1, in/C, out, C]", weight.shape)
    expected = "be int8 in this mode" if is_int8 else "be 16-bit with no_quant"
    require(_OP, (weight.dtype is torch.int8) == is_int8, name, expected, weight.dtype)
    return weight[0]


def _needed(name: str, scale: Tensor | None) -> Tensor:
    if scale is None:
        raise ValueError(f"{_OP}: `{name}` must be given in this mode, got none")
    # A packed scale has the bits of an f32 in its low half.
    return (
        scale.flatten().view(torch.float32)[::2] if scale.dtype is torch.int64 else scale.flatten()
    )


def _pages(name: str, cache: Tensor, width: int, is_nz: bool) -> Tensor:
    """Only a cache's bytes count, whatever its shape."""
    columns = _STRIP_BYTES // cache.itemsize
    page = (-(-width // columns), _NZ_BLOCK, columns)
    try:
        return cache.view(-1, *page) if is_nz else cache.view(len(cache), -1, width)
    except RuntimeError:
        unit = f"blocks of {list(page)}" if is_nz else f"rows of {width}"
        raise ValueError(f"{_OP}: `{name}` must hold {unit}, got {list(cache.shape)}") from None


def mla_preprocess(
    hiddenState: Tensor,  # noqa: N803
    wdqkv: Tensor,
    descale0: Tensor | None,
    gamma1: Tensor,
    beta1: Tensor | None,
    wuq: Tensor,
    descale1: Tensor | None,
    gamma2: Tensor,
    cos: Tensor,
    sin: Tensor,
    wuk: Tensor,
    kv_cache: Tensor,
    kv_cache_rope: Tensor,
    slotmapping: Tensor,
    quant_scale0: Tensor | None,
    quant_offset0: Tensor | None,
    bias0: Tensor | None,
    quant_scale1: Tensor | None,
    quant_offset1: Tensor | None,
    bias1: Tensor | None,
    ctkv_scale: Tensor | None,
    q_nope_scale: Tensor | None,
    cache_mode: str | None,
    quant_mode: str | None,
    enable_inner_out: bool | None,
    q_out0: Tensor,
    kv_cache_out0: Tensor,
    q_out1: Tensor,
    kv_cache_out1: Tensor,
    inner_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Fills and returns the last five arguments. `kv_cache` and `kv_cache_rope` are not read."""
    quant_mode = _mode(_OP, "quant_mode", quant_mode, "per_token_quant_symm", _QUANT_MODES)
    cache_mode = _mode(_OP, "cache_mode", cache_mode, "krope_ctkv", _CACHE_MODES)
    is_int8, is_static = quant_mode != "no_quant", quant_mode == "per_tensor_quant_asymm"
    is_nz, writes_int8 = cache_mode != "krope_ctkv", cache_mode == "int8_nzcache"
    for name, out in (("q_out0", q_out0), ("kv_cache_out0", kv_cache_out0)):
        expected = "be int8 with int8_nzcache, and only then"
        require(_OP, (out.dtype is torch.int8) == writes_int8, name, expected, out.dtype)
    require(_OP, cos.ndim == 2, "cos", "have 2 dimensions", cos.shape)
    ops.project_latent(
        q_out0,
        q_out1,
        _pages("kv_cache_out0", kv_cache_out0, gamma2.numel(), is_nz),
        _pages("kv_cache_out1", kv_cache_out1, cos.shape[1], is_nz),
        hiddenState,
        slotmapping,
        cos,
        sin,
        _weight("wdqkv", wdqkv, is_int8),
        _weight("wuq", wuq, is_int8),
        wuk,
        gamma1,
        gamma2,
        query_bias=beta1 if is_int8 else None,
        normed_query=inner_out if enable_inner_out else None,
        down_scales=_needed("descale0", descale0) if is_int8 else None,
        down_bias=bias0 if is_static else None,
        down_x_scale=_needed("quant_scale0", quant_scale0) if is_static else None,
        down_x_offset=quant_offset0 if is_static else None,
        up_scales=_needed("descale1", descale1) if is_int8 else None,
        up_bias=bias1 if is_static else None,
        up_x_scale=_needed("quant_scale1", quant_scale1) if is_static else None,
        up_x_offset=quant_offset1 if is_static else None,
        cache_scale=_needed("ctkv_scale", ctkv_scale) if writes_int8 else None,
        query_scales=_needed("q_nope_scale", q_nope_scale) if writes_int8 else None,
    )
    return q_out0, kv_cache_out0, q_out1, kv_cache_out1, inner_out
