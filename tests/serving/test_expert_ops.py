"""The expert, routing and LoRA calls that the tiny checkpoints do not reach."""

# ruff: noqa: E402  (vLLM's modules look for the ops on import.)

import runpy
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from vllm.platforms import current_platform

from harness import refused

current_platform.import_kernels()

from vllm import _cpu_ops
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe.router import cpu_router

from tilewright.integrations.experts import Experts, Gating, Stack
from tilewright.integrations.vllm import lora, routing

ADAPTERS = (7, 7, 0, 9, 0, 9)  # For each token. 0 is none.
SLOTS = [9, 7]


def oai(h, alpha=1.702, limit=7.0):
    gate, up = h[0::2].clamp(max=limit), h[1::2].clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + 1)


def mixed(x, ids, weights, matrices, act):
    """`matrices(token, expert)` gives the two that a route uses."""
    out = torch.zeros_like(x, dtype=torch.float64)
    for token, route in (ids >= 0).nonzero().tolist():
        up, down = (each.double() for each in matrices(token, ids[token, route]))
        out[token] += weights[token, route] * (down @ act(up @ x[token].double()))
    return out.float()


@pytest.fixture
def layer():
    x, up, down = torch.randn(6, 40), torch.randn(3, 48, 40) / 6, torch.randn(3, 40, 24) / 5
    return x, up, down, torch.rand(6, 2), torch.randint(-1, 3, (6, 2), dtype=torch.int32)


@pytest.mark.parametrize(
    ("method", "act"),
    [
        (0, lambda h: functional.silu(h[:24]) * h[24:]),
        (1, lambda h: oai(h, 1.5, 1.0)),
        (2, lambda h: functional.gelu(h[:24]) * h[24:]),
        (3, lambda h: functional.gelu(h[:24], approximate="tanh") * h[24:]),
    ],
    ids=["silu", "oai", "gelu", "gelu_tanh"],
)
def test_fused_experts_takes_the_releases_arguments(layer, method, act):
    x, up, down, weights, ids = layer
    packed = map(torch.ops._C.convert_weight_packed, (up, down))
    arguments = [out := torch.empty_like(x), x, *packed, weights, ids, 0, *[None] * 8]
    torch.ops._C.fused_experts_cpu(*arguments, 1.5, 1.0, True, method)
    torch.testing.assert_close(out, mixed(x, ids, weights, lambda _, e: (up[e], down[e]), act))
    with refused("act_method", out):
        torch.ops._C.fused_experts_cpu(*arguments, None, None, True, 1 if method == 1 else 4)


def test_fused_moe(layer):
    x, up, down, weights, ids = layer
    packed = (_cpu_ops.cpu_prepack_moe_weight(each, "vec") for each in (up, down))
    out = torch.empty_like(x)
    _cpu_ops.cpu_fused_moe(out, x, *packed, None, None, weights, ids, "swigluoai", "vec")
    torch.testing.assert_close(out, mixed(x, ids, weights, lambda _, e: (up[e], down[e]), oai))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
def test_routers_choose_as_vllms_do(scoring, grouped, biased, renormalize):
    routing.install()
    stock = runpy.run_path(cpu_router.__file__)["select_experts"]
    logits = torch.randn(20, 16)
    options = {"num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    options["e_score_correction_bias"] = torch.randn(16) / 4 if biased else None

    def spread(select):
        weights, ids = select(
            None, logits, 3, grouped, renormalize, scoring_func=scoring, **options
        )
        return torch.zeros_like(logits).scatter(1, ids.long(), weights)

    torch.testing.assert_close(spread(cpu_router.select_experts), spread(stock))


def wrapper(kind):
    built = kind(len(ADAPTERS), len(ADAPTERS), "cpu")
    built.update_metadata(LoRAMapping(ADAPTERS, ADAPTERS), SLOTS, 2, 0)
    return built


@pytest.mark.parametrize("call", ["add_lora_grouped_linear", "apply_lora_full_linear"])
def test_calls_for_other_layers_do_what_vllms_do(call):
    if call == "add_lora_grouped_linear":
        y, x = torch.randn(6, 3, 10), torch.randn(6, 3, 12)
        stacks = (torch.randn(2, 3, 4, 12), torch.randn(2, 3, 10, 4))
    else:
        y, x = torch.randn(6, 10), torch.randn(6, 12)
        stacks = (torch.randn(2, 1, 10, 12), torch.randn(2, 10), torch.tensor([False, True]))
    got, expected = y.clone(), y.clone()
    getattr(wrapper(lora.PunicaWrapper), call)(got, x, *stacks)
    getattr(wrapper(PunicaWrapperCPU), call)(expected, x, *stacks)
    torch.testing.assert_close(got, expected)
    assert not torch.equal(got, y)


def test_experts_with_shared_factors_and_gates_to_interleave(layer):
    x, up, down, weights, ids = layer
    shrinks = torch.randn(2, 2, 1, 4, 40) / 6, torch.randn(1, 2, 3, 4, 24) / 5
    expands = torch.randn(2, 2, 3, 24, 4) / 4, torch.randn(1, 2, 1, 40, 4) / 4
    context = SimpleNamespace(
        punica_wrapper=wrapper(lora.PunicaWrapper),
        fully_sharded=False,
        w13_lora_a_stacked=shrinks[0],
        w13_lora_b_stacked=expands[0],
        w2_lora_a_stacked=shrinks[1],
        w2_lora_b_stacked=expands[1],
    )
    up_changes, down_changes = (b @ a for a, b in zip(shrinks, expands, strict=True))

    def merged(token, expert):
        if not ADAPTERS[token]:
            return up[expert], down[expert]
        slot = SLOTS.index(ADAPTERS[token])
        interleaved = up_changes[:, slot, expert].transpose(0, 1).flatten(0, 1)
        return up[expert] + interleaved, down[expert] + down_changes[0, slot, expert]

    stacks = (Stack.from_floats(each, None, None) for each in (up, down))
    experts = Experts(*stacks, Gating("swiglu_oai", "interleaved"))
    lora.mix_adapted(experts, context, out := torch.empty_like(x), x, ids, weights)
    torch.testing.assert_close(out, mixed(x, ids, weights, merged, oai))
