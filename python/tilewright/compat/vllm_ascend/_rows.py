"""Norms and the filter of logits, which take each row on its own."""

import torch
from torch import Tensor

from tilewright import ops


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _empty_rstd(op: str, x: Tensor, gamma: Tensor) -> Tensor:
    leading = x.shape[: max(x.ndim - gamma.ndim, 0)]
    if gamma.ndim == 0 or x.shape != leading + gamma.shape:
        raise ValueError(
            f"{op}: `gamma` must have the shape of the last dimensions of {list(x.shape)}, "
            f"got {list(gamma.shape)}"
        )
    return x.new_empty(leading + (1,) * gamma.ndim, dtype=torch.float32)


def _joined(tensor: Tensor, gamma: Tensor) -> Tensor:
    """`tensor` with the dimensions that the mean runs over as one."""
    return tensor if gamma.ndim == 1 else tensor.flatten(-gamma.ndim)


def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Returns y = x · rstd · (1 + gamma), and rstd."""
    rstd = _empty_rstd("npu_gemma_rms_norm", x, gamma)
    y = _empty_like(x)
    ops.rms_norm(
        _joined(y, gamma),
        _joined(x, gamma),
        _joined(gamma, gamma),
        epsilon,
        weight_offset=1.0,
        rstd=_joined(rstd, gamma),
    )
    return y, rstd


def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y = x · rstd · gamma + beta, rstd, and x = x1 + x2."""
    rstd = _empty_rstd("npu_add_rms_norm_bias", x1, gamma)
    for name, tensor, like in (("x2", x2, x1), ("beta", beta, gamma)):
        if tensor is not None and tensor.shape != like.shape:
            raise ValueError(
                f"npu_add_rms_norm_bias: `{name}` must have shape {list(like.shape)}, "
                f"got {list(tensor.shape)}"
            )
    y, x = _empty_like(x1), _empty_like(x1)
    ops.rms_norm(
        _joined(y, gamma),
        _joined(x1, gamma),
        _joined(gamma, gamma),
        epsilon,
        bias=None if beta is None else _joined(beta, gamma),
        residual=_joined(x2, gamma),
        residual_out=_joined(x, gamma),
        rstd=_joined(rstd, gamma),
    )
    return y, rstd, x


def npu_apply_top_k_top_p(
    logits: Tensor, p: Tensor | None = None, k: Tensor | None = None
) -> Tensor:
    """Returns `logits` with -inf for each token that top-k, and then top-p, drops."""
    if p is None and k is None:
        raise ValueError("npu_apply_top_k_top_p: at least one of `p` and `k` must be given")
    out = _empty_like(logits)
    ops.filter_logits(out, logits, top_k=k, top_p=p)
    return out
