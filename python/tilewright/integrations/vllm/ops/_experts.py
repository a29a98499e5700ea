"""The expert layer whose arguments differ from those of `tilewright.compat.vllm_cpu`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright import ops
from tilewright.compat._quantized import choose
from tilewright.compat.vllm_cpu._experts import fused_experts_into
from tilewright.integrations.vllm.ops._table import Table

KERNELS = Table()

_ACT_METHODS: dict[int, ops.Activation] = {0: "silu", 1: "swiglu_oai", 2: "gelu", 3: "gelu_tanh"}


@KERNELS.op(
    "(Tensor(a0!) out, Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, "
    "Tensor topk_ids, int moe_comp_method, Tensor? w1_scale, Tensor? w2_scale, Tensor? w1_zero, "
    "Tensor? w2_zero, Tensor? a1_scale, int[]? block_size, Tensor? w1_bias, Tensor? w2_bias, "
    "float? alpha, float? limit, bool is_vnni, int act_method) -> ()"
)
def fused_experts_cpu(
    out: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    moe_comp_method: int,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    w1_zero: Tensor | None,
    w2_zero: Tensor | None,
    a1_scale: Tensor | None,
    block_size: Sequence[int] | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    alpha: float | None,
    limit: float | None,
    is_vnni: bool,
    act_method: int,
) -> None:
    """`alpha` and `limit` are for SwiGLU-OAI, and have no effect on the other activations."""
    activation = choose("fused_experts_cpu", "act_method", act_method, _ACT_METHODS)
    if a1_scale is not None:
        raise ValueError("fused_experts_cpu: `a1_scale` must be None, for x is never fp8")
    options: dict[str, Any] = {}
    if activation == "swiglu_oai":
        if alpha is None or limit is None:
            raise ValueError("fused_experts_cpu: `act_method` 1 needs both `alpha` and `limit`")
        options = {"gate": "interleaved", "alpha": alpha, "limit": limit}
    fused_experts_into(
        out,
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        moe_comp_method,
        w1_scale,
        w2_scale,
        w1_zero,
        w2_zero,
        block_size,
        w1_bias,
        w2_bias,
        is_vnni,
        activation=activation,
        **options,
    )
