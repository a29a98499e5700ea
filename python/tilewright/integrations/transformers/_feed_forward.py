"""Reads transformers' MLPs and mixtures of experts."""

from typing import Any

import torch

from tilewright.integrations.experts import Experts, Gating, Stack
from tilewright.integrations.feed_forward import Mixture, Mlp
from tilewright.integrations.matrices import Weights
from tilewright.integrations.transformers._checks import ACTIVATION_OF_CLASS
from tilewright.integrations.transformers._modules import PackedLinear
from tilewright.integrations.transformers._mxfp4 import Mxfp4Experts


def feed_forward(layer: Any, weights: Weights | None) -> Mlp | Mixture:
    block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    if not hasattr(block, "experts"):
        return Mlp(
            PackedLinear(block.gate_proj, block.up_proj, weights=weights),
            PackedLinear(block.down_proj, weights=weights),
            ACTIVATION_OF_CLASS[type(block.act_fn)],
        )
    router = block.router if hasattr(block, "router") else block.gate
    return Mixture(
        PackedLinear(router),  # It is small, and an error here would choose other experts.
        _experts(block.experts, weights),
        router.top_k,
        # The routers without this setting renormalise, or take the softmax last, which is the same.
        renormalize=getattr(router, "norm_topk_prob", True),
        shared=_shared_expert(block, weights) if hasattr(block, "shared_expert") else None,
    )


def _experts(module: Any, weights: Weights | None) -> Experts:
    def stack(name: str) -> Stack:
        if isinstance(module, Mxfp4Experts):
            return module.stack(name)
        floats, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
        return Stack.from_floats(floats.mT if module.is_transposed else floats, bias, weights)

    if hasattr(module, "act_fn"):
        gating = Gating(ACTIVATION_OF_CLASS[type(module.act_fn)])
    else:
        gating = Gating("swiglu_oai", "interleaved", module.alpha, module.limit)
    return Experts(stack("gate_up_proj"), stack("down_proj"), gating)


def _shared_expert(block: Any, weights: Weights | None) -> Mixture:
    mlp = block.shared_expert
    matrices = (torch.cat((mlp.gate_proj.weight, mlp.up_proj.weight)), mlp.down_proj.weight)
    up, down = (Stack.from_floats(each.unsqueeze(0), None, weights) for each in matrices)
    expert = Experts(up, down, Gating(ACTIVATION_OF_CLASS[type(mlp.act_fn)]))
    gate = PackedLinear(block.shared_expert_gate)
    return Mixture(gate, expert, routes=1, renormalize=False, scoring="sigmoid")
