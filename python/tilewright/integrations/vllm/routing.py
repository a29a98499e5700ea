"""Puts the routers of vLLM's expert layers on `ops.route_tokens`."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import cpu_router

from tilewright import ops


def _route(logits: Tensor, routes: int, renormalize: bool, **options: Any) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((len(logits), routes), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    ops.route_tokens(weights, ids, logits, renormalize=bool(renormalize), **options)
    return weights, ids


def _route_in_groups(
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: ops.Scoring,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return _route(
        gating_output,
        topk,
        renormalize,
        scoring=scoring_func,
        bias=None if e_score_correction_bias is None else e_score_correction_bias.data,
        groups=num_expert_group,
        kept_groups=topk_group,
        group_top=1 if e_score_correction_bias is None else 2,
        scale=routed_scaling_factor,
    )


def install() -> None:
    cpu_router._softmax_topk = _route
    cpu_router._grouped_topk = _route_in_groups
